"""Candidates that lose whatever the reward model thinks of them."""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise

from greenroom.conversations.conversation import Conversation
from greenroom.conversations.replies import is_text

_WORD = re.compile(r"\w+")
# A copy with a word added or lost is still one: most of its pairs of neighbouring words are the message's.
_SHARED_PAIRS = 0.75
_FEWEST_WORDS_OF_A_PARTIAL_COPY = 4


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
