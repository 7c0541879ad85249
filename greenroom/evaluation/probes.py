"""The model-written role-play conversations that a service is measured on.

The score takes them from the front and the timed stages from the back. So the score's conversations
do not depend on other budgets, and a score that stops early meets none that a timed stage sent.
"""

import functools
import hashlib
import secrets
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from greenroom.conversations.conversation import Conversation, Message
from greenroom.conversations.files import read_conversations


@dataclass(frozen=True)
class ProbeSet:
    title: str
    conversations: tuple[Conversation, ...]

    @property
    def name(self) -> str:
        """The title and a hash of the content: scores compare only where this is equal."""
        content = "\n".join(conversation.model_dump_json() for conversation in self.conversations)
        return f"{self.title}@{hashlib.sha256(content.encode()).hexdigest()[:12]}"

    def for_scoring(self, count: int) -> list[Conversation]:
        return list(islice(cycle(self.conversations), count))

    def for_timing(self, count: int, skip: int = 0) -> list[Conversation]:
        """Each opens with a number of its own, so that no prefix cache has seen it, in any run."""
        chosen = islice(cycle(reversed(self.conversations)), skip, skip + count)
        first = secrets.randbelow(1_000_000)
        # Reversed, neighbours differ in their first digit.
        return [_tagged(probe, f"({f'{first + i:06}'[::-1]}) ") for i, probe in enumerate(chosen)]


@functools.cache
def builtin_probes() -> ProbeSet:
    return ProbeSet("greenroom-probes", tuple(read_conversations(Path(__file__).with_name("probes.jsonl"))))


def _tagged(conversation: Conversation, tag: str) -> Conversation:
    # The first message too, because a formatter may leave the memory out.
    first, *rest = conversation.chat_history
    history = (Message(sender=first.sender, message=tag + first.message), *rest)
    return conversation.model_copy(update={"memory": tag + conversation.memory, "chat_history": history})
