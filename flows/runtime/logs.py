"""The library's log lines go to the Prefect run, and to the log of the submission that it works on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from greenroom.errors import TransientError
from greenroom.flows.runtime.events import open_registry

# A context variable, so that runs which share a process never write to each other's logs.
current_submission: ContextVar[str | None] = ContextVar("current_submission", default=None)


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", record.getMessage())
        if submission_id := current_submission.get():
            with suppress(TransientError):
                open_registry().log(submission_id, record.levelname, record.getMessage())


_handler = _ToRun(logging.INFO)


@contextmanager
def logging_to_run(submission_id: str | None = None) -> Iterator[None]:
    library = logging.getLogger("greenroom")
    library.setLevel(logging.DEBUG)
    library.propagate = False
    library.addHandler(_handler)
    token = current_submission.set(submission_id)
    try:
        yield
    finally:
        current_submission.reset(token)
