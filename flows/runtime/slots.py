"""The target's slots for heavy work, as a Prefect concurrency limit."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import Self

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.lost_runs import reconcile
from greenroom.flows.runtime.retries import prefect_outage
from greenroom.pipeline.lifecycle.capacity import must_wait_for_room
from greenroom.storage.registry.platform import is_paused, last_seen

logger = logging.getLogger(__name__)

LIMIT = "greenroom-slots"
# Prefect's shortest. A killed run's slot is free again after this long.
_LEASE_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = 5
# A run notes its lease just after it has got it.
_SECONDS_TO_NOTE = 5


class Slot:
    """Taken when asked for, and given back at the latest when its `with` block ends.

    The limits are the platform's of today, whatever settings a submission started with.
    """

    def __init__(self) -> None:
        self._held: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        if self._held:
            return
        slots = last_seen(open_registry()).settings.target.slots
        with get_client(sync_client=True) as client:
            with suppress(ObjectAlreadyExists):
                client.upsert_global_concurrency_limit_by_name(LIMIT, slots)
            limit = client.read_global_concurrency_limit_by_name(LIMIT)
        if limit.active_slots >= limit.limit and not free_leaked_slots():
            logger.info("Waiting for one of the target's slots (target.slots: %d)", limit.limit)
        self._held = ExitStack()
        self._held.enter_context(
            concurrency(
                LIMIT, strict=True, lease_duration=_LEASE_SECONDS, raise_on_lease_renewal_failure=False
            )
        )
        flow_runs.note_newest_lease()

    def take_for_new_service(self) -> None:
        """Also waits while the target is full of services that need a slot to reach their verdict."""
        registry = open_registry()
        settings = last_seen(registry).settings
        limit, is_told = settings.target.max_live_services, False
        while not self._held:
            with logging_to_run():  # What this fixes belongs in no one submission's log.
                reconcile(registry, settings)
            self.take()
            if must_wait_for_room(registry, limit) and not is_paused(registry):
                self.release()
                if not is_told:
                    logger.info(
                        "Waiting for a live service to get its verdict (target.max_live_services: %d)", limit
                    )
                is_told = True
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def release(self) -> None:
        held, self._held = self._held, None
        try:
            if held:
                held.close()
                flow_runs.forget_lease()
        except Exception as error:
            # The work is done, and the lease runs out by itself.
            if not (cause := prefect_outage(error)):
                raise
            logger.warning("%s The slot will be free within a minute.", cause)


def free_leaked_slots() -> int:
    """Returns how many. A server that keeps leases in memory forgets them in a restart, but not their count."""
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
