"""Waiting for the cluster. A watch only says when to look: each look reads the whole state anew."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from greenroom.errors import DeadlineError
from greenroom.targets.kubernetes.api import Api
from greenroom.targets.kubernetes.failures import ClusterOutageError
from greenroom.targets.kubernetes.kinds import Kind
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A proxy can drop a watch without a word.
_SECONDS_BETWEEN_LOOKS = 10.0
_SECONDS_TO_SETTLE = 0.1


@dataclass(frozen=True)
class Waiting:
    # What is in the way, if that is worth telling.
    obstacle: str = ""


@dataclass(frozen=True)
class Vigil:
    api: Api
    kinds: Sequence[Kind]
    labels: str
    awaited: str

    def until(self, look: Callable[[], T | Waiting], deadline: Deadline, every: float | None = None) -> T:
        changed, told = threading.Event(), set()
        with ExitStack() as watches:
            for kind in self.kinds:
                watches.enter_context(self.api.watching(kind, self.labels, changed))
            while isinstance(seen := _through_outages(look), Waiting):
                if seen.obstacle and seen.obstacle not in told:
                    logger.info("%s", seen.obstacle)
                    told.add(seen.obstacle)
                try:
                    self._sleep(changed, deadline, every or _SECONDS_BETWEEN_LOOKS)
                except DeadlineError as error:
                    raise DeadlineError(f"{error} {seen.obstacle}".rstrip()) from None
        return seen

    def _sleep(self, changed: threading.Event, deadline: Deadline, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not changed.wait(deadline.next_wait(self.awaited)) and time.monotonic() < end:
            pass
        time.sleep(_SECONDS_TO_SETTLE)
        changed.clear()


def _through_outages(look: Callable[[], T | Waiting]) -> T | Waiting:
    try:
        return look()
    except ClusterOutageError as error:
        return Waiting(str(error))
