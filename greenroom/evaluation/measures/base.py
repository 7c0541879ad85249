"""What a measure is. The verdict, the record, the commands and the pages know no more of one than this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from markupsafe import Markup

from greenroom.evaluation.subject import Subject
from greenroom.formats.schema import FrozenModel
from greenroom.storage.records.results import GateResult, Results
from greenroom.submission.gates import Gates

R = TypeVar("R")
M = TypeVar("M", bound=FrozenModel)


class Row(NamedTuple):
    # An empty one goes on from the row above.
    label: str
    # A text, or a table with its header first.
    content: str | Sequence[Sequence[str]]
    # The pages show it only to those who manage.
    is_private: bool = False


class Tile(NamedTuple):
    label: str
    figure: str
    note: str


class Measure(ABC, Generic[R]):
    # Its result is stored under this.
    name: str
    result_type: type[R]
    # Its heading on the page and in the report, a note below its rows, and what the report says in their absence.
    title: str
    legend = ""
    if_missing = ""
    # Unless they pass, these gates quote replies, which the pages show only to those who manage.
    private_gates: tuple[str, ...] = ()

    def result_in(self, results: Results) -> R | None:
        result: R | None = results.result_of(self.name, self.result_type)
        return result

    @abstractmethod
    def gates(self, result: R | None, bounds: Gates) -> list[GateResult]:
        """Each passes, fails or is undecided, and says why. None: it has not been measured."""

    @abstractmethod
    def fields(self, result: R | None) -> dict[str, Any]:
        """Of the public record. Unknown values are null."""

    @abstractmethod
    def rows(self, result: R) -> Iterable[Row]:
        """For the terminal, the page, the report and the verdict's artifact in Prefect."""

    def brief_rows(self, result: R, other: R | None) -> Iterable[tuple[str, str]]:
        """For `compare`, which sets them beside those of `other`."""
        return [(label, text) for label, text, _ in self.rows(result) if label and isinstance(text, str)]

    def charts(self, result: R, bounds: Gates) -> Iterable[Markup]:
        return ()

    def tile(self, result: R) -> Tile | None:
        """A figure for the top of the page."""
        return None


class ServiceMeasure(Measure[M]):
    """One that asks a service, and so can be run again."""

    # Its failure has many causes, so a run that stops at a reject still lets the next measure name one.
    finds_only_symptoms = False

    @abstractmethod
    def run(self, subject: Subject) -> M | None:
        """None where it does not apply."""

    @abstractmethod
    def conditions(self, result: M) -> str:
        """What it was measured on and with, in words. Results under other conditions stand side by side."""

    def settles(self, latest: M, earlier: M, subject: Subject) -> bool:
        """Whether the latest has all the evidence of the earlier one, and so may clear a gate that failed."""
        return False

    def fields(self, result: M | None) -> dict[str, Any]:
        return {self.name: result and result.model_dump(mode="json")}
