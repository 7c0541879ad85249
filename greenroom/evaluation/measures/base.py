"""What a measure is."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from greenroom.evaluation.subject import Subject
from greenroom.storage.records.results import GateResult
from greenroom.submission.gates import Gates

R = TypeVar("R")
Shown = TypeVar("Shown", contravariant=True)

# A label, with a text or a table. An empty label goes on from the row above.
Row = tuple[str, str | Sequence[Sequence[str]]]


class Measure(Protocol[Shown]):
    # The field of `Results` that holds its result.
    name: str

    def gates(self, result: Shown | None, bounds: Gates) -> list[GateResult]:
        """Each passes, fails or is undecided, and says why. None: it has not been measured."""

    def fields(self, result: Shown | None) -> dict[str, Any]:
        """Of the public record. Unknown values are null."""

    def rows(self, result: Shown) -> Iterable[Row]:
        """For the terminal and the report."""


class ServiceMeasure(Measure[R], Protocol[R]):
    """One that asks a service, and so can be run again."""

    def run(self, subject: Subject) -> R | None:
        """None where it does not apply."""

    def conditions(self, result: R) -> str:
        """What it was measured on and with, in words. Results under other conditions stand side by side."""

    def settles(self, latest: R, earlier: R, subject: Subject) -> bool:
        """Whether the latest has all the evidence of the earlier one, and so may clear a gate that failed."""
