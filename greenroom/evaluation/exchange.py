"""A timed request, and what came of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from greenroom.evaluation.answers import Answer

Failure = Literal["unreachable", "dropped", "timeout", "bad answer", "empty"]

_KEPT_ERRORS = 5


@dataclass(frozen=True)
class Exchange:
    """It has an answer, or else a failure with its error. Times are monotonic."""

    # Its conversation's place among those that were to be sent.
    index: int
    sent: float
    ended: float
    answer: Answer | None = None
    failure: Failure | None = None
    error: str = ""

    @property
    def latency(self) -> float:
        return self.ended - self.sent


def commonest(errors: Iterable[str]) -> tuple[str, ...]:
    return tuple(error for error, _ in Counter(filter(None, errors)).most_common(_KEPT_ERRORS))
