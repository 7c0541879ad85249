"""Freeing slots that no run holds.

A server that keeps its leases in memory forgets them in a restart, but not their count.
"""

import time

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.exceptions import ObjectNotFound

from greenroom.flows.runtime import flow_runs

LIMIT = "greenroom-slots"
# A run notes its lease just after it has got it.
_SECONDS_TO_NOTE = 5


def free_leaked_slots() -> int:
    """Returns how many there were."""
    with get_client(sync_client=True) as client:
        taken, leases = seen = _look(client)
        if taken <= len(leases):
            return 0
        time.sleep(_SECONDS_TO_NOTE)
        if _look(client) != seen:
            return 0
        client.update_global_concurrency_limit(LIMIT, GlobalConcurrencyLimitUpdate(active_slots=len(leases)))
    return taken - len(leases)


def _look(client: SyncPrefectClient) -> tuple[int, set[str]]:
    try:
        taken = client.read_global_concurrency_limit_by_name(LIMIT).active_slots
    except ObjectNotFound:
        taken = 0
    return taken, flow_runs.noted_leases(client) if taken else set()
