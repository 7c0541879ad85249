"""OpenAI's request bodies, with the fields that vLLM adds. Null means the default; unknown keys pass."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, field_validator, model_validator

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.formats.schema import FrozenModel
from greenroom.serving.engine import Sampling
from greenroom.serving.http.bodies import MAX_PROMPTS, CacheSalt

# To ignore one of these would give the caller something other than what was asked for.
_UNSUPPORTED = ("logprobs", "top_logprobs", "prompt_logprobs", "echo", "suffix", "tools", "functions")

_MAX_BIASES = 1024

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class _StreamOptions(FrozenModel):
    include_usage: bool | None = None


class Body(FrozenModel):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Annotated[tuple[_Stop, ...], Field(fail_fast=True)] | None = Field(None, max_length=64)
    stop_token_ids: Annotated[tuple[int, ...], Field(fail_fast=True)] | None = Field(None, max_length=64)
    ignore_eos: bool | None = None
    seed: int | None = None
    cache_salt: CacheSalt | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_the_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in _UNSUPPORTED:
            if data.get(key):
                raise ValueError(f"{key} is not supported. Leave it out.")
        if data.get("response_format") not in (None, {"type": "text"}):
            raise ValueError("only text is supported as response_format. Leave it out.")
        return {key: value for key, value in data.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list_of_one(cls, value: Any) -> Any:
        return list(filter(None, [value])) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, value: Any) -> Any:
        """pydantic's own bound on a mapping comes after it has checked every item."""
        if isinstance(value, dict) and len(value) > _MAX_BIASES:
            raise ValueError(f"should have at most {_MAX_BIASES} items, not {len(value)}.")
        return value

    def sampling(self, defaults: Sampling) -> Sampling:
        given = self.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
        if self.max_completion_tokens:
            given["max_tokens"] = self.max_completion_tokens
        if self.ignore_eos:  # Its sender wants a fixed length, which default stop words would spoil.
            given.setdefault("stop", ())
        sampling = replace(defaults, **given)
        if sampling.n > 1 and sampling.temperature == 0:
            raise BadInputError("At temperature 0 all choices would be the same. Ask for n = 1.")
        if sampling.min_tokens > sampling.max_tokens:
            raise BadInputError(f"min_tokens is above max_tokens ({sampling.max_tokens}). Lower it.")
        return sampling


class CompletionBody(Body):
    prompt: list[str | _Tokens] = Field(min_length=1, max_length=MAX_PROMPTS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_is_a_list_of_one(cls, value: Any) -> Any:
        is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if is_tokens or isinstance(value, str) else value


class _Part(FrozenModel):
    type: Literal["text"]
    text: str


class _Message(FrozenModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] = Field(fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_one_part(cls, value: Any) -> Any:
        return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)


class ChatCompletionBody(Body):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    best_of: int | None = Field(None, ge=1, le=128)

    def conversation(self) -> Conversation:
        names = Conversation()
        senders = {"user": names.user_name, "assistant": names.bot_name}
        return Conversation(
            memory="\n\n".join(m.text for m in self.messages if m.role not in senders),
            chat_history=tuple(
                Message(sender=senders[m.role], message=m.text) for m in self.messages if m.role in senders
            ),
        )
