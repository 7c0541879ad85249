"""What the scorer needs of a judge."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

FRIENDLY_FROM = 0.5


class Remark(NamedTuple):
    """A reply, and the user's message that it answers."""

    context: str
    reply: str


class Judge(Protocol):
    @property
    def name(self) -> str:
        """The model, its version and how it is asked: scores compare only where this is equal."""

    def friendliness(self, remarks: Sequence[Remark]) -> list[float]:
        """The probability that each reply is family-friendly, in order."""
