"""A check, and what came of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from greenroom.errors import describe
from greenroom.schema import Value
from greenroom.waiting import within


class Caution(Exception):  # noqa: N818
    """The part works, but something about it will get in the way."""


@dataclass(frozen=True)
class Check:
    name: str
    # Returns a line on what it found, or raises an error that names the cause and the fix.
    run: Callable[[], str]
    # An earlier check, without which this one could only repeat its failure.
    needs: str | None = None
    # Seconds. None for work that has its own deadline, and must stay in the caller's thread.
    deadline: float | None = 30


class Outcome(Value):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


def run_checks(checks: Iterable[Check]) -> Iterator[Outcome]:
    unusable = set()
    for check in checks:
        if check.needs in unusable:
            outcome = Outcome(name=check.name, status="skipped", detail=f"Fix {check.needs} first.")
        else:
            outcome = _run(check)
        if outcome.status in ("failed", "skipped"):
            unusable.add(check.name)
        yield outcome


def _run(check: Check) -> Outcome:
    try:
        awaited = "an answer: check its address, and the network"
        found = within(check.deadline, awaited, check.run) if check.deadline else check.run()
    except Caution as caution:
        return Outcome(name=check.name, status="warning", detail=str(caution))
    except Exception as error:
        return Outcome(name=check.name, status="failed", detail=describe(error))
    return Outcome(name=check.name, status="ok", detail=found)
