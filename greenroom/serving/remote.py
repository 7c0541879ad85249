"""An engine and a reward model that other servers run."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from pydantic import AliasChoices, AliasPath, Field, FiniteFloat, ValidationError

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.formats.schema import FrozenModel, M
from greenroom.formats.urls import is_url, key_in
from greenroom.serving import engine
from greenroom.serving.engine import Delta, Deltas, Prediction, Sampling, ScoredToken
from greenroom.serving.remote_stream import Candidates, Chunk, likeliest
from greenroom.serving.reward import LAST_TOKENS, ending
from greenroom.system.digests import key_of
from greenroom.system.http import HttpClient, NoAnswerError, Response, error_message, proxy_for
from greenroom.system.waiting import retry_after

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# A busy engine keeps a request waiting for its first token, but not for this long.
_READ_SECONDS = 600
_SECONDS_BETWEEN_CALLS = 0.25
_SECONDS_WHEN_BUSY = 1
_OUTAGES = (408, 429, 500, 502, 503, 504)
# vLLM refuses more. The rest are applied to its stream.
_MOST_STOP_STRINGS = 4
# vLLM adds each candidate's index to the seed, and its engine dies if the sum does not fit in 63 bits.
_SEEDS = 2**62


class _Card(FrozenModel):
    id: str
    # As vLLM and llama.cpp name it.
    context: int | None = Field(
        None, validation_alias=AliasChoices("max_model_len", AliasPath("meta", "n_ctx"))
    )


class _Models(FrozenModel):
    data: tuple[_Card, ...]


class _Logprob(FrozenModel):
    logprob: float
    rank: int


class _Reading(FrozenModel):
    # vLLM's own field. For each token but the first: itself and the likeliest, by their ids.
    prompt_logprobs: tuple[dict[int, _Logprob] | None, ...] | None = None


class _Readings(FrozenModel):
    choices: tuple[_Reading]


class _Classified(FrozenModel):
    index: int
    # Logits, despite the name, since we ask for no activation.
    probs: tuple[FiniteFloat, ...] = Field(min_length=1)


class _Classification(FrozenModel):
    data: tuple[_Classified, ...]


class RemoteEngine:
    """Any server that speaks OpenAI's completions."""

    def __init__(self, url: str, model: str, special_tokens: Mapping[str, int], vocabulary_size: int) -> None:
        """`url` may end in /v1. `special_tokens` has the id of each, by its text."""
        self._root = url.rstrip("/").removesuffix("/v1")
        self._server = _Server("engine", self._root, "GREENROOM_ENGINE_KEY")
        self._model = model
        self._special_tokens = special_tokens
        self._vocabulary_size = vocabulary_size
        self._context: int | None = None

    async def wait_until_ready(self) -> None:
        """For as long as it takes: whoever started the engine has the deadline."""
        logger.info("Waiting for the engine at %s", self._root)
        while True:
            try:
                listing = await self._server.read(f"{self._root}/v1/models")
                break
            except TransientError:
                await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
        contexts = {card.id: card.context for card in self._parsed(_Models, listing).data}
        if contexts and self._model not in contexts:
            self._model = next(iter(contexts))
        self._context = contexts.get(self._model)
        logger.info("The engine serves %s.", self._model)

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Deltas:
        sampling = engine.fit_to_context(prompt, sampling, self._context)
        body = completion_body(self._model, prompt, sampling, self._special_tokens, self._vocabulary_size)
        scored = await self._score_prompt(prompt, sampling)
        if not sampling.max_tokens:
            for index in range(sampling.n):
                yield Delta(index, "", 0, "length", prompt_logprobs=scored)
            return
        is_unfiltered = "skip_special_tokens" in body
        silent = self._special_tokens.keys() - body["preserved_tokens"] if is_unfiltered else ()
        # Only the engine knows on which side of min_tokens a stop string lies, as its chunks merge and lag.
        theirs = body.get("stop", ()) if sampling.min_tokens else ()
        stops = [stop for stop in sampling.stop if stop not in theirs]
        candidates = Candidates(sampling, stops, silent, scored)
        async with self._server.stream(f"{self._root}/v1/completions", body) as response:
            unread = b""
            # Lines are split as bytes: a text's own line separators, such as U+2028, are not the stream's.
            async for received in response.content.iter_any():
                *lines, unread = (unread + received).split(b"\n")
                for chunk in filter(None, map(self._chunk_in, lines)):
                    for delta in candidates.take(chunk):
                        yield delta
                if candidates.need_no_more:
                    break
        if candidates.last is None:
            raise GreenroomError(
                f"{self._server.name} left {candidates.unfinished} of {sampling.n} candidates unfinished. "
                "If it does not support `n`, set best_of to 1."
            )
        yield candidates.last

    async def predict(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Prediction]:
        tokens = [*prompt, *reply]
        engine.check_tokens(tokens, Sampling(), self._vocabulary_size)
        places = (await self._read(tokens, engine.TOP_LOGPROBS))[len(prompt) :]
        predictions = [
            Prediction(
                place[token].rank,
                tuple(sorted((each.logprob for each in place.values()), reverse=True)[: engine.TOP_LOGPROBS]),
            )
            for token, place in zip(reply, places, strict=False)
            if place and token in place and len(place) >= engine.TOP_LOGPROBS
        ]
        if len(predictions) != len(reply):
            raise GreenroomError(f"{self._server.name} does not give prompt_logprobs, as vLLM does.")
        return predictions

    async def _score_prompt(self, prompt: Sequence[int], sampling: Sampling) -> tuple[ScoredToken, ...]:
        if (top := sampling.prompt_logprobs) is None:
            return ()
        places = await self._read(prompt, top, sampling.cache_salt)
        scored = tuple(
            ScoredToken(
                token, place[token].logprob, likeliest({t: own.logprob for t, own in place.items()}, top)
            )
            for token, place in zip(prompt, places, strict=False)
            if place and token in place
        )
        if len(scored) != len(prompt) - 1:
            raise BadInputError(
                f"{self._server.name} does not give a prompt's logprobs, as vLLM does. Leave out echo."
            )
        return scored

    async def _read(
        self, tokens: Sequence[int], top: int, salt: str | None = None
    ) -> Sequence[dict[int, _Logprob] | None]:
        body = {
            "model": self._model,
            "prompt": list(tokens),
            "max_tokens": 1,
            "temperature": 0,
            "prompt_logprobs": top,
            **_salt_field(salt),
        }
        answer = self._parsed(_Readings, await self._server.read(f"{self._root}/v1/completions", body))
        return answer.choices[0].prompt_logprobs or ()

    def _chunk_in(self, line: bytes) -> Chunk | None:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            return None
        chunk = self._parsed(Chunk, data)
        if chunk.error:
            raise GreenroomError(f"{self._server.name} failed: {error_message(data):.300}")
        if chunk.failure:
            raise TransientError(
                f"{self._server.name} broke off a reply, with finish_reason {chunk.failure!r}. Try again."
            )
        return chunk

    def _parsed(self, shape: type[M], data: bytes) -> M:
        try:
            return shape.model_validate_json(data)
        except ValidationError:
            raise GreenroomError(
                f"{self._server.name} does not speak OpenAI's protocol: it sent {data[:100]!r}. Check its URL."
            ) from None


class RemoteReward:
    """A server that speaks vLLM's `/classify`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._server = _Server("reward model", url, "GREENROOM_REWARD_KEY")

    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        body = {
            "input": [ending(context + candidate) for candidate in candidates],
            "truncate_prompt_tokens": LAST_TOKENS,
            # By default it is the end, which is the candidate, that gets cut off.
            "truncation_side": "left",
            "use_activation": False,
        }
        try:
            data = await self._server.read(self._url, body)
        except BadInputError as error:  # Whoever is chatting did nothing wrong.
            raise GreenroomError(str(error)) from error
        try:
            logits = {item.index: item.probs for item in _Classification.model_validate_json(data).data}
            return [_goodness(logits[index]) for index in range(len(candidates))]
        except (ValidationError, KeyError):
            raise GreenroomError(
                f"{self._server.name} did not give a score for each text, as vLLM's /classify does: "
                f"it sent {data[:100]!r}."
            ) from None


class _Server:
    """A server that a service depends on, with its failures sorted into bad input and outages."""

    def __init__(self, role: str, url: str, key_variable: str) -> None:
        if not _is_plain_url(url):
            raise BadInputError(
                f"The {role}'s URL should read like http://HOST:PORT, with no password or query in it."
            )
        self.name = f"The {role} at {url}"
        self._key_variable, self._key = key_variable, key_in(key_variable)
        self._proxy = proxy_for(url)

    @asynccontextmanager
    async def stream(self, url: str, body: object = None) -> AsyncIterator[Response]:
        # A client for each request: vLLM closes an idle connection after 5 s, and a request could race the close.
        http = HttpClient(connect_seconds=_CONNECT_SECONDS, keepalive_seconds=0, proxy=self._proxy)
        try:
            async with (
                aclosing(http),
                http.request(url, body, key=self._key, read_timeout=_READ_SECONDS) as response,
            ):
                if response.status >= 300:
                    raise self._refusal(response.status, await response.read(), retry_after(response.headers))
                yield response
        except NoAnswerError as error:
            raise TransientError(f"{self.name} does not answer ({error}).") from error

    async def read(self, url: str, body: object = None) -> bytes:
        async with self.stream(url, body) as response:
            return await response.read()

    def _refusal(self, status: int, body: bytes, wait: float | None) -> GreenroomError:
        if status in (401, 403):
            return GreenroomError(f"{self.name} answered {status}. Set {self._key_variable} to its key.")
        text = f"{self.name} answered {status}: {error_message(body):.300}"
        if status in (400, 413, 422):
            return BadInputError(text)
        if status == 429 and wait is None:  # Our own caller gets 503, which alone does not say to wait.
            wait = _SECONDS_WHEN_BUSY
        return TransientError(text, wait) if status in _OUTAGES else GreenroomError(text)


def completion_body(
    model: str,
    prompt: Sequence[int],
    sampling: Sampling,
    special_tokens: Mapping[str, int],
    vocabulary_size: int,
) -> dict[str, Any]:
    """The prompt goes as tokens, so that the engine adds no second BOS."""
    engine.check_tokens(prompt, sampling, vocabulary_size)
    body = {
        "model": model,
        "prompt": list(prompt),
        "stream": True,
        # Under load vLLM puts several tokens in a chunk, so each chunk must say how many there have been.
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        # These go even at their defaults, as each engine has defaults of its own.
        "n": sampling.n,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k if 0 < sampling.top_k < vocabulary_size else 0,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        **_salt_field(sampling.cache_salt),
    }
    if sampling.logprobs is not None:  # llama.cpp takes 0 for none.
        body |= {"logprobs": max(1, sampling.logprobs), "return_tokens_as_token_ids": True}
    if sampling.seed is not None:
        body["seed"] = sampling.seed % _SEEDS
    # An engine leaves special tokens out of its text, where no stop string would ever find them.
    stop_tokens = [special_tokens[stop] for stop in sampling.stop if stop in special_tokens]
    optional: dict[str, object] = {
        "min_tokens": sampling.min_tokens,
        "ignore_eos": sampling.ignore_eos,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()},
        "stop_token_ids": [*sampling.stop_token_ids, *stop_tokens],
        # llama.cpp's, which has neither the field above nor skip_special_tokens. vLLM ignores it.
        "preserved_tokens": [token for token in special_tokens if any(token in s for s in sampling.stop)],
    }
    if _awaited_special_tokens(sampling, special_tokens):
        # With no stop string the engine holds no text back, so each special token arrives whole.
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    else:
        # The engine would find a stop string in the leading white space too.
        stops = [stop for stop in sampling.stop if not (sampling.skip_leading_space and stop[0].isspace())]
        optional["stop"] = [stop for stop in stops if stop not in special_tokens][:_MOST_STOP_STRINGS]
    return body | {name: value for name, value in optional.items() if value}


def _salt_field(salt: str | None) -> dict[str, str]:
    """vLLM refuses a salt with `/` or `@`, which base64 and email addresses have."""
    return {"cache_salt": key_of(salt)} if salt else {}


def _awaited_special_tokens(sampling: Sampling, special_tokens: Mapping[str, int]) -> set[str]:
    """Those that are a part of some stop string, as in `<|im_start|>user`."""
    longer = [stop for stop in sampling.stop if stop not in special_tokens]
    return {token for token in special_tokens if any(token in stop for stop in longer)}


def _goodness(logits: Sequence[float]) -> float:
    """The one output, or the log-probability of the last label if there are several."""
    if len(logits) == 1:
        return logits[0]
    top = max(logits)
    return logits[-1] - top - math.log(sum(math.exp(logit - top) for logit in logits))


def _is_plain_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        may_hold_a_secret = "@" in parts.netloc or parts.query
        return is_url(url) and bool(parts.hostname) and parts.port != 0 and not may_hold_a_secret
    return False
