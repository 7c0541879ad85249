"""Chat-shaped text for calibration and for the damage measure, and its tokens."""

import json
import logging
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

from greenroom.checkpoints.chat_format import ChatFormat
from greenroom.checkpoints.config import context_length
from greenroom.checkpoints.templates import open_tokenizer
from greenroom.errors import BadInputError
from greenroom.formats.profiles import BUILT_IN_TEXT, MAX_DAMAGE_CHATS, OWN_TEXT
from greenroom.system.digests import key_of

logger = logging.getLogger(__name__)

# Messages with a `role` and a `content`, as a chat template takes them.
Chat = Sequence[dict[str, str]]

MAX_CALIBRATION_CHATS = 512
_MAX_CALIBRATION_TOKENS_PER_CHAT = 2048
# With fewer, an interval over chats cannot be trusted.
FEWEST_DAMAGE_CHATS = 12
_FEWEST_DAMAGE_CHARACTERS = 1000
FIRST_LOOK_CHATS = 20
# KL differs more among chats than within one, so many short chats tell more than a few long ones.
_MAX_DAMAGE_TOKENS_PER_CHAT = 128
# A chat that is cut keeps these, since attention leans on a sequence's first tokens.
_OPENING_TOKENS = 4
_EXCERPT_TURNS, _EXCERPT_CHARACTERS_PER_TURN = 4, 500
# Raise it whenever the same chats would give another damage.
_DAMAGE_VERSION = 1
# Some templates print today's date. The weights, and a build that is resumed tomorrow, must not depend on it.
_NOW = datetime(2025, 1, 15, 12, tzinfo=UTC)
_TEXTS = Path(__file__).parent / "texts"


def calibration_chats() -> list[Chat]:
    return _read("calibration.jsonl")


def damage_chats() -> list[Chat]:
    return _read("damage.jsonl")


@dataclass(frozen=True)
class DamageText:
    """The chats that damage is measured on. Any first few of them are a fair draw."""

    chats: Sequence[Chat] = field(repr=False)
    is_private: bool

    @classmethod
    def built_in(cls) -> Self:
        return cls(damage_chats(), is_private=False)

    @classmethod
    def from_data(cls, chats: Iterable[Chat]) -> Self:
        """Excerpts of a team's chats, or else our own if they are too few or too short."""
        excerpts: list[Chat] = []
        for excerpt in map(_excerpt, chats):
            if excerpt not in excerpts:
                excerpts.append(excerpt)
            if len(excerpts) == MAX_DAMAGE_CHATS:
                break
        spoken = {turn["content"] for chat in excerpts for turn in chat if turn["role"] != "system"}
        if len(excerpts) >= FEWEST_DAMAGE_CHATS and sum(map(len, spoken)) >= _FEWEST_DAMAGE_CHARACTERS:
            return cls(excerpts, is_private=True)
        logger.warning(
            "The data has fewer than %d different conversations or %d characters in them, "
            "so damage is measured on the built-in chats",
            *(FEWEST_DAMAGE_CHATS, _FEWEST_DAMAGE_CHARACTERS),
        )
        return cls.built_in()

    @property
    def name(self) -> str:
        return f"{OWN_TEXT if self.is_private else BUILT_IN_TEXT}@{key_of(self.chats, _DAMAGE_VERSION)[:16]}"


class DamageTokens(NamedTuple):
    tokens: list[int]
    # How many of the last ones count. Those before are another chat's too, as a template's or a persona's are.
    counted: int


def calibration_tokens(folder: Path, chats: Sequence[Chat] | None = None) -> list[list[int]]:
    """Of the user's chats, or else of ours."""
    chats = chats or calibration_chats()
    if len(chats) > MAX_CALIBRATION_CHATS:
        logger.info(
            "Calibrating on %d of the %d conversations, evenly spaced", MAX_CALIBRATION_CHATS, len(chats)
        )
        chats = [chats[n * len(chats) // MAX_CALIBRATION_CHATS] for n in range(MAX_CALIBRATION_CHATS)]
    return tokenize(folder, chats, _MAX_CALIBRATION_TOKENS_PER_CHAT)


def damage_tokens(folder: Path, chats: Sequence[Chat]) -> list[DamageTokens]:
    """A long chat loses its middle: its start may be the same in all, and its end has the reply."""
    most, whole = _limit(folder, _MAX_DAMAGE_TOKENS_PER_CHAT), _tokens(open_tokenizer(folder), chats)
    own = most - _OPENING_TOKENS
    found = []
    for tokens in whole:
        shared = max((_shared_length(tokens, other) for other in whole if other is not tokens), default=0)
        cut = tokens if len(tokens) <= most else tokens[:_OPENING_TOKENS] + tokens[-own:]
        found.append(DamageTokens(cut, max(1, min(len(tokens) - shared, own))))
    return found


def tokenize(folder: Path, chats: Sequence[Chat], max_tokens: int) -> list[list[int]]:
    """Each chat as the model in `folder` would meet it, cut to `max_tokens` and to the model's context."""
    most = _limit(folder, max_tokens)
    return [tokens[:most] for tokens in _tokens(open_tokenizer(folder), chats)]


def _limit(folder: Path, max_tokens: int) -> int:
    return min(max_tokens, context_length(json.loads((folder / "config.json").read_bytes())) or max_tokens)


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return len(list(takewhile(bool, map(operator.eq, one, other))))


def _excerpt(chat: Chat) -> Chat:
    """The persona and the last turns, each by its end: a long start may be the same in all chats."""
    spoken = [turn for turn in chat if turn["role"] != "system"][-_EXCERPT_TURNS:]
    turns = [turn for turn in chat[:1] if turn["role"] == "system"] + spoken
    return [turn | {"content": turn["content"][-_EXCERPT_CHARACTERS_PER_TURN:]} for turn in turns]


def _tokens(tokenizer: Any, chats: Sequence[Chat]) -> list[list[int]]:
    # Without a sound template, the service will have a formatter instead.
    with suppress(BadInputError):
        chat_format = ChatFormat(tokenizer)
        texts = [chat_format.transcript(chat, _NOW) for chat in chats]
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    texts = ["\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in chat) for chat in chats]
    return [tokenizer.encode(text, verbose=False) for text in texts]


def _read(name: str) -> list[Chat]:
    return [json.loads(line)["messages"] for line in (_TEXTS / name).read_bytes().splitlines()]
