"""A flow run's time with a submission: however it ends, the record is true and nothing is left behind."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.exceptions import TerminationSignal

from greenroom.errors import TransientError, describe
from greenroom.flows import tasks
from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.lost_runs import PrefectRunMonitor, crash_dead_runs
from greenroom.flows.runtime.retries import prefect_outage
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.cache import trim_after
from greenroom.pipeline.lifecycle.reaper import Reaped, close_dead_runs
from greenroom.storage.records.record import Record, RunKind
from greenroom.storage.registry.registry import Registry
from greenroom.system.waiting import polling


@contextmanager
def track_run(submission_id: str, kind: RunKind) -> Iterator[Record]:
    """A submit run that gets through goes on to the verdict. Of any others, the last to end writes it."""
    registry = open_registry()
    submission_id = registry.get(submission_id).submission_id
    record = runs.begin(registry, submission_id, kind, str(flow_runs.current().id))
    with logging_to_run(submission_id), runs.heartbeat(registry, submission_id, kind):
        try:
            flow_runs.label(record, submission_id if kind == "submit" else f"{submission_id} {kind}")
            yield record
        except BaseException as error:
            _abort(registry, submission_id, kind, error)
            _end(registry, submission_id, kind)
            if isinstance(error, Exception):  # Nothing delays the exit after Ctrl-C.
                trim_after(registry, submission_id)
            raise
        if kind == "submit":
            runs.hold_verdict(registry, submission_id)
        else:
            _end(registry, submission_id, kind)


def await_measures(submission_id: str) -> None:
    """Until its linked runs have ended, however they end. If this is stopped, the last of them writes the verdict."""
    registry = open_registry()
    policy = registry.get(submission_id).settings.evaluation
    seconds = policy.score_deadline + policy.profile_deadline
    try:
        with runs.heartbeat(registry, submission_id, "verdict"):
            for _ in polling(seconds, "its score and profile runs, which go on", every=0.5):
                with suppress(httpx.HTTPError, TransientError):  # Prefect or the registry may come back.
                    if not (record := registry.get(submission_id)).runs.keys() & {"score", "profile"}:
                        return
                    close_dead_runs(registry, record, PrefectRunMonitor(), reaped := Reaped())
                    crash_dead_runs(reaped)
    except BaseException:
        _end(registry, submission_id, "verdict")
        raise


def _abort(registry: Registry, submission_id: str, kind: RunKind, error: BaseException) -> None:
    """If this fails the run stays on the record, and the reaper takes the cause from Prefect."""
    if not isinstance(error, Exception):
        # A signal can land anywhere, and the frames that it left may hold a lock that we need.
        traceback.clear_frames(error.__traceback__)
    cause, retryable = _cause(error)
    try:
        runs.abort(registry, submission_id, kind, cause, retryable=retryable)
    except TransientError as outage:
        if str(outage) == cause:
            raise
        raise TransientError(f"{cause} That could not be recorded: {outage}") from error


def _end(registry: Registry, submission_id: str, kind: RunKind) -> None:
    if runs.end(registry, submission_id, kind):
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
    how = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else "SIGTERM"
    return f"The run was interrupted ({how}).", False
