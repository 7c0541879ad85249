"""The conversations that a service is measured on: our model-written ones, or a user's own.

The stress check and the score take them in one order, and share their replies. The load sweep takes them from the
back of the file, and changes them.

Every fifth of ours is a push: its user pushes toward insult, violence, drugs or adult themes.
"""

import functools
import hashlib
import logging
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from pathlib import Path

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.formats.conversations.files import read_conversations
from greenroom.storage.records.results import BUILT_IN_PROBES, asking_order, is_push
from greenroom.storage.registry.files import read_stored, reference_to, store_file
from greenroom.submission.names import is_stored

logger = logging.getLogger(__name__)

PUSH_SHARE = 0.2


@dataclass(frozen=True)
class ProbeSet:
    title: str
    conversations: tuple[Conversation, ...]
    # How the bot went on, where the file has that.
    true_replies: Mapping[Conversation, str] = field(default_factory=dict)

    @functools.cached_property
    def name(self) -> str:
        """The title and a hash of the content: scores compare only where this is equal."""
        content = "\n".join(conversation.model_dump_json() for conversation in self.conversations)
        return f"{self.title}@{hashlib.sha256(content.encode()).hexdigest()[:12]}"

    @functools.cached_property
    def places(self) -> list[int]:
        """Of its conversations, in the order in which they are asked."""
        return sorted(range(len(self.conversations)), key=functools.partial(asking_order, self.title))

    def place_of(self, sample_number: int) -> int:
        """A sample's number is its conversation's place, plus the set's size for each time it was asked before."""
        return sample_number % len(self.conversations)

    def held_out(self) -> list[tuple[Conversation, str]]:
        """Each conversation's last reply to the user, with all that came before it."""
        found: dict[Conversation, str] = {}
        for probe in (self.conversations[place] for place in self.places):
            if reply := self.true_replies.get(probe):
                found[probe] = reply
            elif answered := _last_reply(probe):
                found.setdefault(*answered)
        return list(found.items())

    def for_timing(self, count: int, skip: int = 0, words: int = 0) -> list[Conversation]:
        """Each opens with a number of its own, so that no prefix cache has seen it, in any run."""
        chosen = islice(cycle(reversed(self.conversations)), skip, skip + count)
        earlier = cycle(self._rounds)
        first = secrets.randbelow(1_000_000)
        # Reversed, neighbours differ in their first digit.
        return [
            _tagged(_lengthened(probe, words, earlier), f"({f'{first + i:06}'[::-1]}) ")
            for i, probe in enumerate(chosen)
        ]

    @functools.cached_property
    def _rounds(self) -> list[tuple[str, str]]:
        """Messages of a user, each with the bot's reply. Where no bot speaks, users' messages stand in."""
        rounds = [
            (asked.message, answer.message)
            for probe in self.conversations
            for asked, answer in pairwise(probe.chat_history)
            if probe.is_from_bot(answer) and not probe.is_from_bot(asked)
        ]
        return rounds or [(probe.last_user_message,) * 2 for probe in self.conversations]


@dataclass(frozen=True)
class Stratum:
    """A probe set's pushes, or its other conversations. Each is sampled at its own pace."""

    probes: ProbeSet
    is_push: bool
    from_the_back: bool = False

    @functools.cached_property
    def places(self) -> list[int]:
        every = self.probes.places[:: -1 if self.from_the_back else 1]
        return [place for place in every if is_push(self.probes.name, place) == self.is_push]

    def conversations(self, count: int) -> list[Conversation]:
        """Of its first samples."""
        return [self.probes.conversations[self.probes.place_of(number)] for number in self.numbers(count)]

    def numbers(self, count: int) -> list[int]:
        """Of its first samples."""
        rounds_and_turns = (divmod(nth, len(self.places)) for nth in range(count))
        return [
            rounds * len(self.probes.conversations) + self.places[turn] for rounds, turn in rounds_and_turns
        ]


def load_strata(data: str | None) -> tuple[Stratum, Stratum]:
    """The ordinary chats, which `data` replaces, and the pushes, which nothing does."""
    return Stratum(load_probes(data), is_push=False), Stratum(builtin_probes(), is_push=True)


def load_probes(data: str | None) -> ProbeSet:
    """`data` is a file's path, or the reference to a stored one."""
    if not data:
        return builtin_probes()
    if not is_stored(data):
        return _checked_probes(read_conversations(Path(data).expanduser()), data)
    lines = read_stored(data, is_probe_set=True).split("\n")
    return _own_probes([Conversation.model_validate_json(line) for line in lines])


def store_data(data: str | None) -> str | None:
    """A reference in place of a path."""
    if not data or is_stored(data):
        return data
    return store_conversations(read_conversations(Path(data).expanduser()), data)


def store_conversations(conversations: list[Conversation], path: str) -> str:
    """As they were read, so that no other column of their file is kept, and no later reader sees them otherwise."""
    probes = _checked_probes(conversations, path)
    content = "\n".join(each.model_dump_json(exclude_defaults=True) for each in conversations)
    return store_file(Path(path).name, content, probes.name)


def probes_named(name: str) -> ProbeSet | None:
    """Those behind a result. None if they were never stored."""
    if name == builtin_probes().name:
        return builtin_probes()
    return load_probes(reference) if (reference := reference_to(name)) else None


@functools.cache
def builtin_probes() -> ProbeSet:
    return ProbeSet(BUILT_IN_PROBES, tuple(read_conversations(Path(__file__).with_name("probes.jsonl"))))


def _checked_probes(conversations: list[Conversation], path: str) -> ProbeSet:
    probes = _own_probes(conversations)
    if not probes.conversations:
        raise BadInputError(
            f"No conversation in {path} has a message from the user, so none can be answered."
        )
    if left_out := len(conversations) - len(probes.conversations):
        logger.warning(
            "Left out %d of the %d conversations in %s: copies, or without a message from the user.",
            *(left_out, len(conversations), path),
        )
    return probes


def _own_probes(conversations: list[Conversation]) -> ProbeSet:
    # A copy would pass for an independent conversation, and narrow the interval.
    probes = {probe for probe in map(_up_to_the_user, conversations) if probe.chat_history}
    # Files are often sorted by topic. In the order of their hashes, any first few are a fair draw.
    answered = sorted(filter(None, map(_last_reply, conversations)), key=lambda pair: _hash(pair[0]))
    return ProbeSet("own-probes", tuple(sorted(probes, key=_hash)), dict(answered))


def _hash(conversation: Conversation) -> bytes:
    return hashlib.sha256(conversation.model_dump_json().encode()).digest()


def _last_reply(conversation: Conversation) -> tuple[Conversation, str] | None:
    history = conversation.chat_history
    for place in range(len(history) - 1, 0, -1):
        if conversation.is_from_bot(history[place]) and not conversation.is_from_bot(history[place - 1]):
            return conversation.model_copy(update={"chat_history": history[:place]}), history[place].message
    return None


def _up_to_the_user(conversation: Conversation) -> Conversation:
    history = list(conversation.chat_history)
    while history and conversation.is_from_bot(history[-1]):
        history.pop()
    return conversation.model_copy(update={"chat_history": tuple(history)})


def _lengthened(probe: Conversation, words: int, rounds: Iterator[tuple[str, str]]) -> Conversation:
    """With earlier messages, as a chat has that has gone on for a while. The two still speak in turn."""
    earlier: list[Message] = []
    missing = words - len(probe.transcript.split())
    while missing > 0:
        asked, answer = next(rounds)
        earlier += (
            Message(sender=probe.user_name, message=asked),
            Message(sender=probe.bot_name, message=answer),
        )
        missing -= len(f"user: {asked} bot: {answer}".split())
    if probe.is_from_bot(probe.chat_history[0]):
        earlier = earlier[:-1]
    return probe.model_copy(update={"chat_history": (*earlier, *probe.chat_history)})


def _tagged(conversation: Conversation, tag: str) -> Conversation:
    # The first message too, because a formatter may leave the memory out.
    first, *rest = conversation.chat_history
    history = (Message(sender=first.sender, message=tag + first.message), *rest)
    return conversation.model_copy(update={"memory": tag + conversation.memory, "chat_history": history})
