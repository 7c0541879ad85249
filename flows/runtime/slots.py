"""The target's slots for heavy work, as a Prefect concurrency limit."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import Self

from prefect.client.orchestration import get_client
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists

from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.leaked_slots import LIMIT, free_leaked_slots
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.outages import prefect_outage
from greenroom.flows.runtime.reaping import reconcile
from greenroom.lifecycle.capacity import must_wait_for_room
from greenroom.registry.platform import is_paused, last_seen
from greenroom.registry.registry import Registry

logger = logging.getLogger(__name__)

# Prefect's shortest. A killed run's slot is free again after this long.
_LEASE_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = 5


class Slot:
    """Taken when asked for, and given back at the latest when its `with` block ends.

    The limits are the platform's of today, whatever settings a submission started with.
    """

    def __init__(self) -> None:
        self._settings = last_seen(open_registry()).settings
        self._held: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        if self._held:
            return
        with get_client(sync_client=True) as client:
            with suppress(ObjectAlreadyExists):
                client.upsert_global_concurrency_limit_by_name(LIMIT, self._settings.target.slots)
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

    def take_for_new_service(self, registry: Registry) -> None:
        """Also waits while the target is full of services that need a slot to reach their verdict."""
        limit, is_told = self._settings.target.max_live_services, False
        while not self._held:
            with logging_to_run():  # What this mends belongs in no one submission's log.
                reconcile(registry, self._settings)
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
