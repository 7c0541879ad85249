"""From a conversation to the text and tokens that an engine continues."""

import re
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from greenroom.conversations.conversation import Conversation, Message
from greenroom.serving.chat_template import ChatTemplate
from greenroom.serving.truncation import Truncation
from greenroom.submission.formatter import Formatter, fill

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ZERO_WIDTH_SPACE = "\u200b"
_GREETING = Conversation().with_message("Hello.")
_SOME_REPLY = "Quixotic"


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: tuple[int, ...]


class PromptBuilder:
    """With no formatter: the model's own chat template, or the plain preset if it has none."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", formatter: Formatter | None, max_input_tokens: int
    ) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_input_tokens
        self._opening = _opening_tokens(tokenizer)
        self._own_template = formatter is None and bool(tokenizer.chat_template)
        formatter = formatter or Formatter()
        self._render = ChatTemplate(tokenizer).render if self._own_template else partial(_format, formatter)
        self._truncation = Truncation(
            self._render,
            lambda text: len(self._encode_rendered(text)),
            max_input_tokens,
            formatter.truncate_by_message,
        )
        markers = [re.escape(t.content) for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._markers = re.compile("|".join(markers) or "(?!)")

    def build(self, conversation: Conversation) -> Prompt:
        text = self._render(self._truncation.apply(self._as_plain_text(conversation)))
        return self._keep_end(text, self._encode_rendered(text))

    def reply_tokens(self, prompt: Prompt, reply: str) -> tuple[int, ...]:
        """The tokens with which the model would give this reply."""
        text = self._space_before_a_reply + self._plain(reply)
        cue, whole = self._encode_rendered(prompt.text), self._encode_rendered(prompt.text + text)
        if whole[: len(cue)] == cue:
            return whole[len(cue) :]
        # The prompt's end would join the reply's start in one token, which a served model cannot take back.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def _space_before_a_reply(self) -> str:
        """A format may leave it to the model, as `Bot:` does."""
        cue = self._render(_GREETING)
        answered = self._render(_GREETING.with_message(_SOME_REPLY, from_bot=True).with_message("Well."))
        return " " if f" {_SOME_REPLY}" in answered and not cue[-1:].isspace() else ""

    def from_text(self, text: str) -> Prompt:
        """A prompt that the caller has formatted. One that is too long loses its start."""
        return self._keep_end(text, self.encode(text))

    def encode(self, text: str) -> tuple[int, ...]:
        """The tokens of a whole prompt, with the tokenizer's BOS once."""
        ids = tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _encode_rendered(self, text: str) -> tuple[int, ...]:
        if self._own_template:  # It writes a BOS itself, if the model was trained with one.
            return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return self.encode(text)

    def _keep_end(self, text: str, ids: tuple[int, ...]) -> Prompt:
        if len(ids) <= self._max_tokens:
            return Prompt(text, ids)
        opening = self._opening if self._max_tokens > len(self._opening) else ()
        end = ids[len(opening) - self._max_tokens :]
        return Prompt(str(self._tokenizer.decode(list(end))), opening + end)

    def _plain(self, text: str) -> str:
        """Break up special tokens in what people typed, so that nobody can end a turn or forge one."""
        return self._markers.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], text)

    def _as_plain_text(self, conversation: Conversation) -> Conversation:
        plain = self._plain
        return Conversation(
            memory=plain(conversation.memory),
            prompt=plain(conversation.prompt),
            bot_name=plain(conversation.bot_name),
            user_name=plain(conversation.user_name),
            chat_history=tuple(
                Message(sender=plain(m.sender), message=plain(m.message)) for m in conversation.chat_history
            ),
        )


def _format(formatter: Formatter, conversation: Conversation) -> str:
    values = conversation.model_dump(exclude={"chat_history"})

    def filled(template: str, message: str = "") -> str:
        return fill(template, message=message, **values)

    history = (
        filled(
            formatter.bot_template if conversation.is_from_bot(message) else formatter.user_template,
            message=message.message,
        )
        for message in conversation.chat_history
    )
    opening = filled(formatter.memory_template) + filled(formatter.prompt_template)
    return opening + "".join(history) + filled(formatter.response_template)


def _opening_tokens(tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """What the tokenizer puts before any text. What it puts after would end the prompt, and is left out."""
    bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return tuple(dressed[: dressed.index(bare[0])]) if bare and bare[0] in dressed else ()
