"""The error for a job or service that ended when it should not have."""

from collections.abc import Sequence

from greenroom.errors import GreenroomError, TransientError
from greenroom.serving.spec import OUTAGE_EXIT_STATUS

LAST_LINES = 10


def ended(how: str, status: int | None, lines: Sequence[str]) -> GreenroomError:
    last = "".join(f"\n  {line}" for line in lines[-LAST_LINES:])
    kind = TransientError if status == OUTAGE_EXIT_STATUS else GreenroomError
    return kind(how + (f" Its last lines:{last}" if last else ""))
