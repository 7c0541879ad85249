"""Waiting: with a deadline whose expiry names what was awaited, or for as long as a server asks."""

import calendar
import contextvars
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from greenroom.errors import DeadlineError

T = TypeVar("T")

# An exception that is sent to a worker thread arrives only between blocking calls, so none is longer.
_LONGEST_WAIT = 0.1
# The deadlines of the `within` calls that the current work runs in.
_enclosing = contextvars.ContextVar[tuple["Deadline", ...]]("_enclosing", default=())


class Deadline:
    """A time limit that several waits can share."""

    def __init__(self, seconds: float, advice: str = "") -> None:
        self._seconds = seconds
        self._advice = advice
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def check(self, awaited: str) -> None:
        if time.monotonic() > self._end:
            expiry = f"Gave up after {self._seconds:g} s of waiting for {awaited}."
            raise DeadlineError(f"{expiry} {self._advice}".rstrip())

    def next_wait(self, awaited: str) -> float:
        """Seconds to block for before asking again. Raises once the time is up."""
        self.check(awaited)
        return _LONGEST_WAIT

    def extend(self, seconds: float) -> None:
        self._end += seconds


def pause(seconds: float) -> None:
    """A wait that a server has asked for. It does not count toward the time that `within` allows."""
    for deadline in _enclosing.get():
        deadline.extend(seconds)
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _LONGEST_WAIT))


def polling(seconds: float, awaited: str, *, every: float = 0.1) -> Iterator[None]:
    """Yields again and again until the caller leaves the loop, or the time is up."""
    deadline = Deadline(seconds)
    while True:
        yield
        deadline.check(awaited)
        time.sleep(every)


def within(seconds: float, awaited: str, work: Callable[[], T]) -> T:
    """For work that changes nothing and cannot be stopped: at the deadline its thread is left behind."""
    deadline = Deadline(seconds)
    outcome: Future[T] = Future()

    def run() -> None:
        _enclosing.set((*_enclosing.get(), deadline))
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    while not outcome.done():
        wait([outcome], deadline.next_wait(awaited))
    return outcome.result()


def retry_after(headers: Mapping[str, str], body: str = "") -> float | None:
    """The seconds that an answer asks us to wait. Azure gives milliseconds too, and Gemini only tells in its body."""
    named = {name.lower(): value for name, value in headers.items()}
    told = named.get("retry-after", "")
    in_body = re.search(r'"retryDelay":\s*"([\d.]+)s"', body)
    for text, unit in (
        (named.get("retry-after-ms", ""), 1e-3),
        (told, 1),
        (in_body[1] if in_body else "", 1),
    ):
        with suppress(ValueError):
            if 0 <= float(text) < math.inf:
                return float(text) * unit
    with suppress(ValueError, OverflowError):
        # A date without a zone is in GMT too.
        return max(0, calendar.timegm(parsedate_to_datetime(told).utctimetuple()) - time.time())
    return None
