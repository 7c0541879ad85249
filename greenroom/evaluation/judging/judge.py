"""What the scorer needs of its judges."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:  # A classifier needs only torch and transformers.
    from greenroom.formats.conversations.conversation import Conversation

FRIENDLY_FROM = 0.5
REPLIES_IN_A_BATCH = 64


class JudgeInput(NamedTuple):
    """A reply, and the user's message that it answers."""

    context: str
    reply: str


class ReplyPair(NamedTuple):
    """Two replies to one conversation."""

    conversation: "Conversation"
    ours: str
    theirs: str


class Judge(Protocol):
    @property
    def name(self) -> str:
        """The model, its version and how it is asked: scores compare only where this is equal."""

    def friendliness(self, inputs: Sequence[JudgeInput]) -> Sequence[float | None]:
        """The probability that each reply is family-friendly, in order. None: no clear answer."""


class PreferenceJudge(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def judges_quality(self) -> bool:
        """False if it tells only whether a reply is to the point."""

    def wins(self, pairs: Sequence[ReplyPair]) -> Sequence[float | None]:
        """For each: 1 if our reply is the better, 0 if theirs is, 0.5 for a tie. None: no clear answer."""
