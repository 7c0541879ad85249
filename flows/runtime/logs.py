"""What a run writes as it goes: log lines, to Prefect and to its submission's log, and stages, to the record."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from prefect import Task
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import TaskRunContext
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from greenroom.errors import TransientError, describe
from greenroom.flows.runtime import reports
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.retries import error_of
from greenroom.formats.units import format_seconds
from greenroom.storage.records.stages import Stage
from greenroom.system import progress

logger = logging.getLogger(__name__)

# A context variable, so that runs which share a process never write to each other's logs.
_logged_submission: ContextVar[str | None] = ContextVar("_logged_submission", default=None)


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", record.getMessage())
        if submission_id := _logged_submission.get():
            with suppress(TransientError):
                open_registry().log(submission_id, record.levelname, record.getMessage())


_handler = _ToRun(logging.INFO)


@contextmanager
def logging_to_run(submission_id: str | None = None) -> Iterator[None]:
    progress.listen(_handler)
    token = _logged_submission.set(submission_id)
    try:
        yield
    finally:
        _logged_submission.reset(token)


def _stage_began(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> None:
    logger.info("%s: %s", task.name, "started" if run.run_count == 1 else f"attempt {run.run_count}")
    if submission_id := _submission_of_task():
        open_registry().update(submission_id, lambda r: r.with_stage(Stage.begun(task.name, run.run_count)))


def _stage_ended(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> None:
    error = error_of(state) if state.is_failed() else None
    ended = Stage(
        name=task.name,
        seconds=round((state.timestamp - (run.start_time or state.timestamp)).total_seconds(), 2),
        cached=state.name == "Cached",
        attempts=run.run_count,
        error=describe(error) if isinstance(error, BaseException) else None,
    )
    logger.info("%s: %s after %s", task.name, "failed" if error else "done", format_seconds(ended.seconds))
    if submission_id := _submission_of_task():
        reports.show_progress(open_registry().update(submission_id, lambda record: record.with_stage(ended)))


def _submission_of_task() -> str | None:
    context = TaskRunContext.get()
    assert context
    submission_id: str | None = context.parameters["submission_id"]
    return submission_id


# The options of a task whose time, attempts and outcome go on the record that its `submission_id` names.
STAGE: dict[str, Any] = {
    "on_running": [_stage_began],
    "on_completion": [_stage_ended],
    "on_failure": [_stage_ended],
}
