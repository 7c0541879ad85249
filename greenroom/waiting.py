"""Waiting with a deadline whose expiry names what was awaited."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from greenroom.errors import DeadlineError

T = TypeVar("T")


def polling(seconds: float, awaited: str, *, every: float = 0.1) -> Iterator[None]:
    """Yields again and again until the caller leaves the loop, or the time is up."""
    end = time.monotonic() + seconds
    while True:
        yield
        if time.monotonic() > end:
            raise _expired(seconds, awaited)
        time.sleep(every)


def within(seconds: float, awaited: str, work: Callable[[], T]) -> T:
    """For work that changes nothing and cannot be stopped: at the deadline its thread is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    if not wait([outcome], seconds).done:
        raise _expired(seconds, awaited)
    return outcome.result()


def _expired(seconds: float, awaited: str) -> DeadlineError:
    return DeadlineError(f"Gave up after {seconds:g} s of waiting for {awaited}.")
