"""A flow run's time with a submission: however it ends, the record is true and nothing is left behind."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.exceptions import TerminationSignal

from greenroom.errors import TransientError, describe
from greenroom.flows import tasks
from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.retries import prefect_outage
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.cache import trim_after
from greenroom.storage.records.record import Record, RunKind
from greenroom.storage.registry.registry import Registry


@contextmanager
def track_run(submission_id: str, run_kind: RunKind) -> Iterator[Record]:
    """The last of a submission's runs to end writes the verdict, also if it failed."""
    registry = open_registry()
    submission_id = registry.get(submission_id).submission_id
    record = runs.begin(registry, submission_id, run_kind, str(flow_runs.current().id))
    with logging_to_run(submission_id), runs.heartbeat(registry, submission_id, run_kind):
        try:
            flow_runs.label(record, submission_id if run_kind == "submit" else f"{submission_id} {run_kind}")
            yield record
        except BaseException as error:
            _abort(registry, submission_id, run_kind, error)
            _end(registry, submission_id, run_kind)
            if isinstance(error, Exception):  # Nothing delays the exit after Ctrl-C.
                trim_after(registry, submission_id)
            raise
        _end(registry, submission_id, run_kind)
        trim_after(registry, submission_id)


def _abort(registry: Registry, submission_id: str, run_kind: RunKind, error: BaseException) -> None:
    """If this fails the run stays on the record, and the reaper takes the cause from Prefect."""
    if not isinstance(error, Exception):
        # A signal can land anywhere, and the frames that it left may hold a lock that we need.
        traceback.clear_frames(error.__traceback__)
    cause, retryable = _cause(error)
    try:
        runs.abort(registry, submission_id, run_kind, cause, retryable=retryable)
    except TransientError as outage:
        if str(outage) == cause:
            raise
        raise TransientError(f"{cause} That could not be recorded: {outage}") from error


def _end(registry: Registry, submission_id: str, run_kind: RunKind) -> None:
    if runs.end(registry, submission_id, run_kind):
        tasks.verdict(submission_id)


def _cause(error: BaseException) -> tuple[str, bool]:
    """In words, and whether another try may succeed."""
    if outage := prefect_outage(error):
        return outage, True
    if not isinstance(error, KeyboardInterrupt | TerminationSignal):
        return describe(error), isinstance(error, TransientError)
    if flow_runs.is_cancelled():
        return "The run was cancelled.", False
    if flow_runs.has_worker():
        return "The run was stopped with its worker.", True
    return (
        f"The run was interrupted ({'Ctrl-C' if isinstance(error, KeyboardInterrupt) else 'SIGTERM'}).",
        False,
    )
