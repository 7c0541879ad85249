"""The scheduled runs of `watch`, `reap`, `rank` and `canary`, as `up`'s worker carries them out.

A process for each would take 5 s of CPU, nearly always to find nothing to do. So the worker calls the flow's function
in a thread, and deletes a run that has nothing to report. The schedules themselves stay as prefect.yaml and the UI
have them, and any other worker can take over at any time.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect.client.orchestration import PrefectClient, SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.objects import FlowRun, State, StateType, WorkPool
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import SyncClientContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Completed, Failed, Running

from greenroom.errors import GreenroomError, describe
from greenroom.flows.canary import canary
from greenroom.flows.rank import rank
from greenroom.flows.reap import reap
from greenroom.flows.runtime.flow_runs import our_deployment
from greenroom.flows.runtime.retries import RETRY_SECONDS
from greenroom.flows.watch import watch
from greenroom.storage.records.record import now
from greenroom.system import progress

logger = logging.getLogger(__name__)

_FLOWS = (watch, reap, rank, canary)
# The name of a completed run's state, if it had something to report.
_REPORTED = "Reported"
_SECONDS_BETWEEN_LIKE_REPORTS = 3600
# As long as Prefect keeps their events.
_KEPT_FOR = timedelta(days=7)
_SECONDS_BETWEEN_PRUNINGS = 3600


class Schedules:
    def __init__(self) -> None:
        self._runners = {
            f"{flow.fn.__module__}.{flow.name}": ScheduleRunner(flow.name, flow.fn) for flow in _FLOWS
        }

    def start(self) -> None:
        for runner in self._runners.values():
            runner.start()
        threading.Thread(target=_keep_pruning, name="pruning", daemon=True).start()

    async def take(self, run: FlowRun, pool: WorkPool, client: PrefectClient) -> bool:
        """False if it needs a process: a person has asked for it, or has given its job a command or variables."""
        if not (run.auto_scheduled and run.deployment_id) or run.run_count:
            return False
        if any(run.id in runner.taken for runner in self._runners.values()):
            return True
        with suppress(ObjectNotFound):
            deployment = await client.read_deployment(run.deployment_id)
            variables = pool.base_job_template.get("variables", {}).get("properties", {})
            job = {name: each.get("default") for name, each in variables.items()} | deployment.job_variables
            runner = self._runners.get(deployment.entrypoint or "")
            if runner and not (job.get("command") or job.get("env")):
                runner.take(run)
                return True
        return False


@dataclass(frozen=True)
class _Report:
    # Each with its level.
    lines: tuple[tuple[int, str], ...] = ()
    done: tuple[str, ...] = ()
    failure: str | None = None


class ScheduleRunner(threading.Thread):
    """Carries out the runs of one flow, one at a time.

    A run stays Scheduled meanwhile, so one that is cut short is carried out by the next worker.
    """

    def __init__(self, name: str, work: Callable[[], object]) -> None:
        super().__init__(name=name, daemon=True)
        self.taken: set[UUID] = set()
        self._work, self._waiting = work, queue.SimpleQueue[FlowRun]()
        self._began = datetime.min.replace(tzinfo=UTC)
        self._last, self._reported_at = _Report(), -math.inf

    def take(self, run: FlowRun) -> None:
        self.taken.add(run.id)
        self._waiting.put(run)

    def run(self) -> None:
        while run := self._waiting.get():
            try:
                # The flow shares this client, as in a run. Each takes 20 ms to make.
                with SyncClientContext() as context, suppress(ObjectNotFound):
                    self.carry_out(run, context.client)
            except Exception as error:  # The next poll brings it again.
                logger.warning("Could not carry out the run %s: %s", run.name, describe(error))
            self.taken.discard(run.id)

    def carry_out(self, run: FlowRun, client: SyncPrefectClient) -> None:
        due = run.next_scheduled_start_time or now()
        time.sleep(max(0, (due - now()).total_seconds()))
        if not _is_waiting(run, client):
            return
        # After a time without a worker, the late runs of a schedule become one.
        report = self._round() if (is_needed := due > self._began) else None
        if is_needed and not _is_waiting(run, client):
            return
        if report:
            self._publish(report, run, client)
        else:
            client.delete_flow_run(run.id)

    def _round(self) -> _Report | None:
        """Its report, unless that is empty, or only repeats a complaint of a short while ago."""
        self._began, lines = now(), _Lines()
        progress.listen(lines)
        try:
            done, failure = self._attempt()
        finally:
            logging.getLogger("greenroom").removeHandler(lines)
        report, last = _Report(tuple(lines.found), done, failure), self._last
        self._last = report
        is_known = report == last and time.monotonic() - self._reported_at < _SECONDS_BETWEEN_LIKE_REPORTS
        if (is_known and not done) or report == _Report():
            return None
        self._reported_at = time.monotonic()
        return report

    def _attempt(self) -> tuple[tuple[str, ...], str | None]:
        """What was done, and why it failed. A failure that has lasted since the last round gets no retries."""
        for delay in (0, *(() if self._last.failure else RETRY_SECONDS)):
            time.sleep(delay)
            try:
                result = self._work()
            except Exception as error:
                failure = describe(error)
                if not isinstance(error, GreenroomError):
                    logging.getLogger("prefect.workers").exception("%s failed", self.name)
            else:
                if isinstance(result, State):
                    return (), result.message if result.is_failed() else None
                return tuple(result) if isinstance(result, list) else (), None
        return (), failure

    def _publish(self, report: _Report, run: FlowRun, client: SyncPrefectClient) -> None:
        client.update_flow_run(run.id, name=self.name)
        client.set_flow_run_state(run.id, Running(timestamp=self._began), force=True)
        client.create_logs(
            LogCreate(
                name="prefect.flow_runs", level=level, message=line, timestamp=now(), flow_run_id=run.id
            )
            for level, line in report.lines
        )
        done: State[None] = Completed(name=_REPORTED, message="\n".join(report.done) or None)
        client.set_flow_run_state(
            run.id, Failed(message=report.failure) if report.failure else done, force=True
        )


class _Lines(logging.Handler):
    """What the thread that made it has logged."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._thread, self.found = threading.get_ident(), list[tuple[int, str]]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.found.append((record.levelno, record.getMessage()))


def _is_waiting(run: FlowRun, client: SyncPrefectClient) -> bool:
    """A person may have cancelled it, or another worker taken it."""
    state = client.read_flow_run(run.id).state
    return bool(state and state.is_scheduled())


def _keep_pruning() -> None:
    while True:
        try:
            with SyncClientContext() as context:
                prune(context.client)
        except Exception as error:
            logger.warning("Could not delete old scheduled runs: %s", describe(error))
        time.sleep(_SECONDS_BETWEEN_PRUNINGS)


def prune(client: SyncPrefectClient) -> None:
    """Deletes our schedules' old runs, and the plain ones that processes left. Other runs are never touched."""
    deployments = [found.id for flow in _FLOWS if (found := our_deployment(flow.name))]
    if not deployments:
        return
    scheduled = filters.FlowRunFilter(
        deployment_id=filters.FlowRunFilterDeploymentId(any_=deployments),
        created_by=filters.FlowRunFilterCreatedBy(type_=["SCHEDULE"]),
    )
    plain = filters.FlowRunFilterStateName(any_=["Completed", "Skipped", "Cancelled"])
    # Also one that never ended, as when its worker was lost.
    begun = filters.FlowRunFilterStateType(any_=[kind for kind in StateType if kind != StateType.SCHEDULED])
    old = filters.FlowRunFilterExpectedStartTime(before_=now() - _KEPT_FOR)
    for condition in (
        {"state": filters.FlowRunFilterState(name=plain)},
        {"state": filters.FlowRunFilterState(type=begun), "expected_start_time": old},
    ):
        # The newest first, which are those that the UI shows.
        wanted, order = scheduled.model_copy(update=condition), FlowRunSort.EXPECTED_START_TIME_DESC
        while page := [
            r for r in client.read_flow_runs(flow_run_filter=wanted, sort=order) if r.auto_scheduled
        ]:
            for run in page:
                with suppress(ObjectNotFound):
                    client.delete_flow_run(run.id)
