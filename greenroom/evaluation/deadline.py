"""The time that a stage has left."""

import time

from greenroom.errors import DeadlineError
from greenroom.units import format_seconds

# An exception that is sent to a worker thread arrives only between blocking calls, so none is longer.
_LONGEST_WAIT = 0.1


class Deadline:
    def __init__(self, stage: str, seconds: float) -> None:
        self._stage = stage
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def next_wait(self, awaited: str) -> float:
        """Seconds to block for before asking again. Raises once the time is up."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise DeadlineError(
                f"The {self._stage} stage ran out of its {format_seconds(self._seconds)} while waiting for "
                f"{awaited}. Raise evaluation.{self._stage}_deadline, or measure less."
            )
        return min(left, _LONGEST_WAIT)
