"""What a conversation gives up, and in which order, to fit the model's input."""

from collections.abc import Callable
from dataclasses import dataclass

from greenroom.conversations.conversation import Conversation, Message


@dataclass(frozen=True)
class Truncation:
    """Cuts only the conversation's own text, so the templates around it stay whole."""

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
