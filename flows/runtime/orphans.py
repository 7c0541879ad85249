"""The runs of `up`'s worker that have lost their process, as in a reboot.

Nothing tells Prefect of them, so they would stay Running, and hold their deployment's only slot for minutes.
"""

import logging
from contextlib import suppress

import psutil
from prefect.client.orchestration import get_client

from greenroom.flows.runtime import flow_runs

logger = logging.getLogger(__name__)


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
