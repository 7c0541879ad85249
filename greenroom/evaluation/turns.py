"""Taking turns on one machine, where scoring beside a load sweep would spoil its figures."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from greenroom.evaluation.endpoint import Endpoint
from greenroom.home import home, make_folder
from greenroom.settings.evaluation import EvaluationPolicy

logger = logging.getLogger(__name__)

_AWAITED = "another measurement on this machine to end"


@contextmanager
def taking_turns(
    stage: Literal["stress", "score", "profile"], endpoint: Endpoint, policy: EvaluationPolicy
) -> Iterator[None]:
    """Scores may run together, and a sweep runs alone. The lock goes with its process, however that ends."""
    if stage == "stress" or not endpoint.is_on_this_machine:
        yield
        return
    deadline, is_told = policy.start_deadline(stage), False
    with (make_folder(home()) / "measuring.lock").open("a+") as file:
        while True:
            try:
                fcntl.flock(file, (fcntl.LOCK_EX if stage == "profile" else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not is_told:
                    logger.info("Waiting for %s", _AWAITED)
                is_told = True
                time.sleep(deadline.next_wait(_AWAITED))
        yield
