"""Flow runs that have lost their process, as after SIGKILL or a reboot.

Nothing tells Prefect of them, so they would stay Running, and hold their deployment's only slot for minutes.
"""

import logging
from contextlib import suppress
from uuid import UUID

import psutil
from prefect.client.orchestration import get_client

from greenroom.flows.runtime import flow_runs
from greenroom.pipeline.lifecycle import reaper
from greenroom.settings import Settings
from greenroom.storage.registry.platform import is_paused
from greenroom.storage.registry.registry import Registry

logger = logging.getLogger(__name__)


def reconcile(registry: Registry, settings: Settings) -> list[str]:
    """Put right what killed runs left, unless automatic changes are paused. Returns what was mended."""
    if is_paused(registry):
        return []
    reaped = reaper.reap(
        registry, settings, flow_runs.why_never_started, flow_runs.reschedule, flow_runs.exit_reason
    )
    for flow_run_id in reaped.dead_flow_runs:
        flow_runs.mark_crashed(UUID(flow_run_id), "Its process was killed, or its machine was lost.")
    return reaped.fixed


def close_orphans(pool: str, worker_name: str) -> None:
    """While no worker of that name runs. A schedule's run is made up for at once."""
    with get_client(sync_client=True) as client:
        under_way, alive = flow_runs.under_way(client, pool), _with_a_process()
        for run in under_way:
            # A worker puts its name on a run just after it has taken it, and before it starts anything.
            is_ours = run.labels.get("prefect.worker.name", run.auto_scheduled and worker_name) == worker_name
            if not is_ours or str(run.id) in alive:
                continue
            logger.info("The run %s was lost with its worker", run.name)
            flow_runs.mark_crashed(run.id, "Its process was killed, or its machine was restarted.")
            if run.auto_scheduled and run.deployment_id:
                client.create_flow_run_from_deployment(run.deployment_id)


def _with_a_process() -> set[str | None]:
    """A run outlives a worker that is killed. Its process id would not tell: after a reboot, that is another's."""
    alive = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            alive.add(process.environ().get("PREFECT__FLOW_RUN_ID"))
    return alive
