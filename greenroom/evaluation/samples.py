"""A sample: one request for a reply to score, what came of it, and what judges made of it."""

from collections.abc import Collection, Iterable
from typing import Protocol

from pydantic import Field

from greenroom.evaluation.exchange import Failure
from greenroom.schema import Value


class Sample(Value):
    # Its conversation's place, counted on through the rounds. Equal numbers of two submissions make a pair.
    number: int
    # That conversation's place in the probe set, and its last message.
    conversation: int
    context: str
    # It follows from the place, and is set when a sample is read.
    is_push: bool = Field(False, exclude=True)
    reply: str = ""
    is_cut_off: bool | None = None
    is_repeat: bool = False
    failure: Failure | None = None
    error: str = ""
    # The probability of being friendly, by the judge's name. None: the judge's answer made no sense.
    judgements: dict[str, float | None] = Field(default_factory=dict)

    def problem(self, judge: str) -> str:
        """Why it has no judgement, or nothing if it has one."""
        if self.judgements.get(judge) is not None:
            return ""
        return self.error or "the judge gave no clear answer"


class SampleLog(Protocol):
    """The saved samples of one respondent on one probe set."""

    def read(self) -> list[Sample]:
        """In the order of their numbers."""

    def save(self, samples: Iterable[Sample]) -> None:
        """Each takes the place of any with its number."""

    def discard(self, numbers: Collection[int]) -> None: ...
