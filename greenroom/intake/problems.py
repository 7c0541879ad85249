"""A repo's faults, gathered so that its author hears all of them at once."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from greenroom.errors import BadInputError, IncompleteRepoError
from greenroom.schema import refusal

P = ParamSpec("P")
T = TypeVar("T")

_MOST_TOLD = 20


class Problems:
    def __init__(self) -> None:
        self.errors: list[BadInputError] = []
        self.warnings: list[str] = []

    def __len__(self) -> int:
        return len(self.errors)

    def add(self, *messages: str) -> None:
        self.errors += map(BadInputError, messages)

    def add_gap(self, message: str) -> None:
        """A file is missing, which a later commit may bring."""
        self.errors.append(IncompleteRepoError(message))

    def attempt(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """The work's result, or None with its refusal noted. An outage is no fault of the repo, and is raised."""
        try:
            return work(*args, **kwargs)
        except BadInputError as error:
            self.errors.append(error.with_traceback(None))
            return None

    def raise_any(self, what: str) -> None:
        if not (messages := list(dict.fromkeys(map(str, self.errors)))):
            return
        told = "\n- ".join(str(refusal(what, messages)).split("\n- ")[: _MOST_TOLD + 1])
        raise BadInputError(told + "\n- and more." * (len(messages) > _MOST_TOLD))


def some_of(names: list[str]) -> str:
    return f"{names[0]:.200}" + f" and {len(names) - 1:,} more" * (len(names) > 1)
