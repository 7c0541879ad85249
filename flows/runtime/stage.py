"""A stage: a task whose time, attempts and outcome go on the submission's record."""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.client.schemas.objects import State, TaskRun

from greenroom.errors import describe
from greenroom.flows.runtime import reports
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import current_submission
from greenroom.flows.runtime.retries import error_of, retried_task
from greenroom.formats.units import format_seconds
from greenroom.storage.records.stages import Stage

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


def stage(name: str, **options: Any) -> Callable[[Callable[P, R]], Task[P, R]]:
    return retried_task(name, on_running=[_began], on_completion=[_ended], on_failure=[_ended], **options)


def _began(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> None:
    logger.info("%s: %s", task.name, "started" if run.run_count == 1 else f"attempt {run.run_count}")
    if submission_id := current_submission.get():
        unfinished = Stage(name=task.name, seconds=0, attempts=run.run_count, error="It has not finished.")
        open_registry().update(submission_id, lambda record: record.with_stage(unfinished))


def _ended(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> None:
    error = error_of(state) if state.is_failed() else None
    ended = Stage(
        name=task.name,
        seconds=round((state.timestamp - (run.start_time or state.timestamp)).total_seconds(), 2),
        cached=state.name == "Cached",
        attempts=run.run_count,
        error=describe(error) if isinstance(error, BaseException) else None,
    )
    logger.info("%s: %s after %s", task.name, "failed" if error else "done", format_seconds(ended.seconds))
    if submission_id := current_submission.get():
        reports.show_progress(open_registry().update(submission_id, lambda record: record.with_stage(ended)))
