"""What ranks the chat front's candidates, and the flaws that make one lose whatever its reward."""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Protocol

from greenroom.formats.conversations.conversation import Conversation, is_text

# A reward model reads this much of the end of conversation and candidate.
LAST_TOKENS = 256

_WORD = re.compile(r"\w+")
# A copy with a word added or lost is still one: most of its pairs of neighbouring words are the message's.
_SHARED_PAIRS = 0.75
_FEWEST_WORDS_OF_A_PARTIAL_COPY = 4


class RewardModel(Protocol):
    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        """How good each candidate is as the next message after `context`. Higher is better."""


def ending(text: str, tokens: int = LAST_TOKENS) -> str:
    """No token has 32 characters, so the cut changes nothing but the time spent on a huge text."""
    return text[-32 * tokens :]


def is_embedding_model(architectures: Sequence[str] | None) -> bool:
    """An encoder such as BertModel, which scores by relevance. Any other must be a classifier."""
    # Many, as all-mpnet-base-v2, still name the head that they were pretrained with.
    bare = ("Model", "ForMaskedLM", "ForPreTraining")
    return any(name.endswith(bare) and "Head" not in name for name in architectures or ())


class Flaw(IntEnum):
    """From best to worst."""

    NONE = 0
    REPEAT = 1
    ECHO = 2
    EMPTY = 3


def flaws(candidates: Sequence[str], conversation: Conversation) -> list[Flaw]:
    asked = _words(conversation.last_user_message)
    earlier = [_words(message.message) for message in conversation.chat_history]

    def flaw(candidate: str) -> Flaw:
        words = _words(candidate)
        if not is_text(candidate):
            return Flaw.EMPTY
        if _copies(words, asked):
            return Flaw.ECHO
        return Flaw.REPEAT if any(_copies(words, message) for message in earlier) else Flaw.NONE

    return [flaw(candidate) for candidate in candidates]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold()) or text.split()


def _copies(words: list[str], message: list[str]) -> bool:
    if len(words) < _FEWEST_WORDS_OF_A_PARTIAL_COPY:
        return words == message
    pairs = set(pairwise(words))
    return len(pairs.intersection(pairwise(message))) >= _SHARED_PAIRS * len(pairs)
