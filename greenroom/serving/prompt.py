"""From a conversation to the text and tokens that an engine continues."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING

from greenroom.checkpoints.templates import TemplateRefusedError, render_chat
from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.submission.formatter import Formatter, fill

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = list[dict[str, str]]

_ZERO_WIDTH_SPACE = "\u200b"
_GREETING = Conversation().with_message("Hello.")
_SOME_REPLY = "Quixotic"
# All that strict templates object to: a system turn, the bot speaking first, one role twice in a row.
_AWKWARD = Conversation(
    memory="alpha",
    chat_history=(
        Message(sender="Bot", message="bravo"),
        Message(sender="User", message="charlie"),
        Message(sender="User", message="delta"),
    ),
)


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
        self._render = _ChatTemplate(tokenizer).render if self._own_template else partial(_format, formatter)
        self._truncation = _Truncation(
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
        start, whole = self._encode_rendered(prompt.text), self._encode_rendered(prompt.text + text)
        if whole[: len(start)] == start:
            return whole[len(start) :]
        # The prompt's end would join the reply's start in one token, which a served model cannot take back.
        return self._encode_bare(text)

    @cached_property
    def _space_before_a_reply(self) -> str:
        """A format may leave it to the model, as `Bot:` does."""
        prompt = self._render(_GREETING)
        answered = self._render(_GREETING.with_message(_SOME_REPLY, from_bot=True).with_message("Well."))
        return " " if f" {_SOME_REPLY}" in answered and not prompt[-1:].isspace() else ""

    def from_text(self, text: str) -> Prompt:
        """A prompt that the caller has formatted. One that is too long loses its start."""
        return self._keep_end(text, self.encode(text))

    def encode(self, text: str) -> tuple[int, ...]:
        """The tokens of a whole prompt, with the tokenizer's BOS once."""
        ids = self._encode_bare(text)
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _encode_rendered(self, text: str) -> tuple[int, ...]:
        # A chat template writes a BOS itself, if the model was trained with one.
        return self._encode_bare(text) if self._own_template else self.encode(text)

    def _encode_bare(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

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
        filled(formatter.bot_template if conversation.is_from_bot(m) else formatter.user_template, m.message)
        for m in conversation.chat_history
    )
    opening = filled(formatter.memory_template) + filled(formatter.prompt_template)
    return opening + "".join(history) + filled(formatter.response_template)


def _opening_tokens(tokenizer: "PreTrainedTokenizerBase") -> tuple[int, ...]:
    """What the tokenizer puts before any text. What it puts after would end the prompt, and is left out."""
    bare, with_special = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return tuple(with_special[: with_special.index(bare[0])]) if bare and bare[0] in with_special else ()


class _ChatTemplate:
    """Renders with the least rearranging of turns under which the template loses none of them."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._arrange = next(filter(self._keeps_all, (_as_spoken, _alternating)), _without_system)

    def render(self, conversation: Conversation) -> str:
        return self._apply(self._arrange(conversation))

    def _apply(self, turns: Turns) -> str:
        return render_chat(
            self._tokenizer, turns, add_generation_prompt=True, enable_thinking=False, thinking=False
        )

    def _keeps_all(self, arrange: Callable[[Conversation], Turns]) -> bool:
        try:
            text = self._apply(arrange(_AWKWARD))
        except TemplateRefusedError:
            return False
        return all(turn["content"] in text for turn in _as_spoken(_AWKWARD))


def _turn(role: str, *paragraphs: str) -> dict[str, str]:
    return {"role": role, "content": "\n\n".join(filter(None, paragraphs))}


def _system(conversation: Conversation) -> Turns:
    turn = _turn("system", conversation.memory, conversation.prompt)
    return [turn] if turn["content"] else []


def _take_turns(turns: Turns) -> Turns:
    """User first, user last, and no role twice in a row."""
    runs = groupby([_turn("user"), *turns, _turn("user")], key=lambda turn: turn["role"])
    return [_turn(role, *(turn["content"] for turn in run)) for role, run in runs]


def _as_spoken(conversation: Conversation) -> Turns:
    return conversation.as_chat() or [_turn("user")]


def _alternating(conversation: Conversation) -> Turns:
    return _system(conversation) + _take_turns(conversation.turns)


def _without_system(conversation: Conversation) -> Turns:
    return _take_turns([_turn("user", conversation.memory, conversation.prompt), *conversation.turns])


@dataclass(frozen=True)
class _Truncation:
    """What a conversation gives up, and in which order, to fit. The templates around its text stay whole."""

    render: Callable[[Conversation], str]
    count_tokens: Callable[[str], int]
    max_tokens: int
    by_message: bool

    def apply(self, conversation: Conversation) -> Conversation:
        for cut in (self._cap_memory, self._trim_prompt, self._drop_history, self._trim_memory):
            if self._fits(conversation):
                break
            conversation = cut(conversation)
        return conversation

    def _fits(self, conversation: Conversation, **changes: object) -> bool:
        return self.count_tokens(self.render(conversation.model_copy(update=changes))) <= self.max_tokens

    def _cap_memory(self, conversation: Conversation) -> Conversation:
        memory = _head(conversation.memory, lambda head: self.count_tokens(head) <= self.max_tokens // 2)
        return conversation.model_copy(update={"memory": memory})

    def _trim_prompt(self, conversation: Conversation) -> Conversation:
        prompt = _head(conversation.prompt, lambda head: self._fits(conversation, prompt=head))
        return conversation.model_copy(update={"prompt": prompt})

    def _drop_history(self, conversation: Conversation) -> Conversation:
        history = conversation.chat_history
        count = _most(len(history), lambda n: self._fits(conversation, chat_history=history[-n:]))
        dropped, kept = history[: len(history) - count], history[len(history) - count :]

        def with_tail(length: int) -> tuple[Message, ...]:
            return (Message(sender=dropped[-1].sender, message=dropped[-1].message[-length:]), *kept)

        # The newest message is cut even by message: a reply to part of it beats a reply to nothing.
        if dropped and not (self.by_message and kept):
            length = _most(
                len(dropped[-1].message), lambda n: self._fits(conversation, chat_history=with_tail(n))
            )
            kept = with_tail(length) if length else kept
        return conversation.model_copy(update={"chat_history": kept})

    def _trim_memory(self, conversation: Conversation) -> Conversation:
        memory = _head(conversation.memory, lambda head: self._fits(conversation, memory=head))
        return conversation.model_copy(update={"memory": memory})


def _head(text: str, fits: Callable[[str], bool]) -> str:
    return text[: _most(len(text), lambda length: fits(text[:length]))]


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0. It searches upward, so huge input stays cheap."""
    low, high = 0, 1
    while high <= limit and fits(high):
        low, high = high, high * 2
    high = min(high, limit + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
