"""A conversation through a model's own chat template, whatever turns that template accepts."""

from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING

from greenroom.conversations.conversation import Conversation, Message
from greenroom.sandbox.templates import TemplateRefusedError, render_chat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = list[dict[str, str]]

# All that strict templates object to: a system turn, the bot speaking first, one role twice in a row.
_AWKWARD = Conversation(
    memory="alpha",
    chat_history=(
        Message(sender="Bot", message="bravo"),
        Message(sender="User", message="charlie"),
        Message(sender="User", message="delta"),
    ),
)


class ChatTemplate:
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
