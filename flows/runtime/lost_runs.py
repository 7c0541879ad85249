"""Flow runs that have lost their process, as after SIGKILL or a reboot.

Nothing tells Prefect of them, so they would stay Running, and hold their deployment's only slot for minutes.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import timedelta
from typing import Any
from uuid import UUID

import httpx
import psutil
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.exceptions import ObjectNotFound
from prefect.states import AwaitingRetry, Crashed

from greenroom.errors import GreenroomError
from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.flow_runs import is_ours
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.reaper import ExitReason, Reaped, RunMonitor, close_dead_runs, reap
from greenroom.settings import Settings
from greenroom.storage.records.record import now
from greenroom.storage.registry.platform import is_paused
from greenroom.storage.registry.registry import Registry

logger = logging.getLogger(__name__)

# A run that a worker has taken, and that has not reached its own code after this long, never will.
_LONGEST_START = timedelta(minutes=15)
_SECONDS_BETWEEN_LOOKS = 2
_PREFECTS_PREAMBLE = re.compile(r"^Flow run encountered an exception: (TransientError: )?")
_LOST = "Its process was lost."


class PrefectRunMonitor(RunMonitor):
    def why_never_started(self, flow_run_id: str) -> str | None:
        with get_client(sync_client=True) as client:
            try:
                state = client.read_flow_run(UUID(flow_run_id)).state
            except ObjectNotFound:
                return "Its run was deleted in Prefect before it began."
        if state and (state.is_cancelling() or state.is_cancelled()):
            return "Its run was cancelled before it began."
        if state and state.is_final():
            return f"Its run ended as {state.name} before it began. {state.message or ''}".strip()
        if state and state.type in flow_runs.UNDER_WAY and now() - state.timestamp > _LONGEST_START:
            return "Its run was lost while it was starting."
        return None

    def exit_reason(self, flow_run_id: str) -> ExitReason:
        state = None
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            state = client.read_flow_run(UUID(flow_run_id)).state
        if state and state.is_failed() and state.message:
            return ExitReason(f"could not record its end. {_PREFECTS_PREAMBLE.sub('', state.message)}")
        if state and (state.is_cancelling() or state.is_cancelled()):
            return ExitReason("was cancelled.", retryable=False)
        return ExitReason("was killed, or its machine was lost.")

    def reschedule(self, flow_run_id: str) -> bool:
        """Queue a lost run again, unless it has no worker or was being cancelled. Its subflows go on."""
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            run = client.read_flow_run(UUID(flow_run_id))
            if run.state_type in (StateType.SCHEDULED, StateType.PENDING):
                return True
            if run.deployment_id and run.state_type in (StateType.RUNNING, StateType.CRASHED):
                itself = filters.FlowRunFilter(id=filters.FlowRunFilterId(any_=[run.id]))
                for task_run in client.read_task_runs(flow_run_filter=itself):
                    state = task_run.state
                    if state and state.is_running() and not state.state_details.child_flow_run_id:
                        client.set_task_run_state(task_run.id, Crashed(message=_LOST), force=True)
                flow_runs.release_lease(client, run)
                again: State[Any] = AwaitingRetry(message=_LOST)
                accepted = client.set_flow_run_state(run.id, again).state
                return bool(accepted and accepted.is_scheduled())
        return False


class WorkerStopMonitor(PrefectRunMonitor):
    """A worker that stops may kill a run before that has recorded why. Prefect sees no more than a crash."""

    def __init__(self) -> None:
        self._were_alive: set[str | None] = set()

    def note_live_runs(self) -> None:
        """Just before the worker is stopped."""
        self._were_alive = _with_a_process()

    def why_never_started(self, flow_run_id: str) -> str | None:
        if flow_run_id in self._were_alive and flow_run_id not in _with_a_process():
            return "Its run was stopped with its worker before it began."
        return super().why_never_started(flow_run_id)

    def exit_reason(self, flow_run_id: str) -> ExitReason:
        reason = super().exit_reason(flow_run_id)
        is_stopped = flow_run_id in self._were_alive and reason.retryable
        return ExitReason("was stopped with its worker.") if is_stopped else reason


@contextmanager
def closing_unstarted_runs(registry: Registry) -> Iterator[None]:
    """A run that is cancelled before it begins has no process to record that."""

    def watch() -> None:
        while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
            with suppress(httpx.HTTPError, GreenroomError):  # Prefect or the registry may come back.
                _close_unstarted(registry)

    stopped = threading.Event()
    threading.Thread(target=copy_context().run, args=(watch,), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _close_unstarted(registry: Registry) -> None:
    monitor = PrefectRunMonitor()
    for record in registry.busy():
        waiting = [run.flow_run_id for run in runs.unfinished(record).values() if not run.process]
        if any(map(monitor.why_never_started, filter(None, waiting))):
            close_dead_runs(registry, record, monitor, reaped := Reaped())
            crash_dead_runs(reaped)


def reconcile(registry: Registry, settings: Settings, monitor: RunMonitor | None = None) -> list[str]:
    """Put right what killed runs left, unless automatic changes are paused. Returns what was fixed."""
    if is_paused(registry):
        return []
    reaped = reap(registry, settings, monitor or PrefectRunMonitor())
    crash_dead_runs(reaped)
    flow_runs.take_back_abandoned()
    return reaped.fixed


def crash_dead_runs(reaped: Reaped) -> None:
    for flow_run_id in reaped.dead_flow_runs:
        flow_runs.mark_crashed(UUID(flow_run_id), "Its process was killed, or its machine was lost.")


def close_orphans(pool: str, worker_name: str) -> None:
    """While no worker of that name runs. A schedule's run is made up for at once."""
    with get_client(sync_client=True) as client:
        under_way, alive = flow_runs.under_way(client, pool), _with_a_process()
        for run in under_way:
            # A worker puts its name on a run just after it has taken it, and before it starts anything.
            taker = run.labels.get("prefect.worker.name", run.auto_scheduled and worker_name)
            if taker != worker_name or str(run.id) in alive or not _is_of_our_deployment(client, run):
                continue
            logger.info("The run %s was lost with its worker", run.name)
            flow_runs.mark_crashed(run.id, "Its process was killed, or its machine was restarted.")
            if run.auto_scheduled and run.deployment_id:
                client.create_flow_run_from_deployment(run.deployment_id)


def _is_of_our_deployment(client: SyncPrefectClient, run: FlowRun) -> bool:
    """Others may deploy to the same pool."""
    with suppress(ObjectNotFound):
        return bool(run.deployment_id and is_ours(client.read_deployment(run.deployment_id)))
    return False


def _with_a_process() -> set[str | None]:
    """A run outlives a worker that is killed. Its process id would not tell: after a reboot, that is another's."""
    alive = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            alive.add(process.environ().get("PREFECT__FLOW_RUN_ID"))
    return alive
