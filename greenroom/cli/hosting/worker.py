"""The process of `up`'s worker. Its arguments are the work pool, its own name, and any queue to keep to.

It is Prefect's process worker, made to cost little while there is nothing to do.
"""

import asyncio
import gc
import logging
import math
import os
import sys
import time
from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import WorkerFlowRunResponse
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventAnyResourceFilter, EventFilter, EventNameFilter
from prefect.utilities.processutils import setup_signal_handlers_worker
from prefect.workers.process import ProcessWorker

from greenroom.cli.hosting.schedules import Schedules
from greenroom.errors import describe
from greenroom.system import progress

logger = logging.getLogger(__name__)

# No event tells that a run's time has come, so each poll also takes the runs that are due before the next.
_IDLE_SECONDS, _PREFETCH_SECONDS = 25, 30
# Prefect sends an event before it commits what the event tells of.
_COMMIT_SECONDS, _BUSY_SECONDS = 0.1, 3
_SECONDS_TO_RECONNECT = 5
# A poll gives the 200 oldest runs. After days without a worker, people's runs wait behind the late ones.
_BACKLOG = 100


class PoolEvents:
    """A poll takes the server 30 ms of CPU. So the worker polls each second only after an event of its pool."""

    def __init__(self) -> None:
        self._arrived = asyncio.Event()
        self._busy_until = math.inf

    async def wait(self) -> None:
        """Until a poll is worth its cost. Without a connection no event would come, so every poll is."""
        self._arrived.clear()
        if time.monotonic() > self._busy_until:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), _IDLE_SECONDS)
                await asyncio.sleep(_COMMIT_SECONDS)

    async def listen(self, pool: UUID) -> None:
        wanted = EventFilter(
            event=EventNameFilter(prefix=["prefect."], exclude_name=["prefect.flow-run.heartbeat"]),
            any_resource=EventAnyResourceFilter(id=[f"prefect.work-pool.{pool}"]),
        )
        while True:
            try:
                async with get_events_subscriber(wanted, reconnection_attempts=0) as events:
                    self.expect_runs(_BUSY_SECONDS)
                    async for _ in events:
                        self.expect_runs(_BUSY_SECONDS)
            except Exception as error:  # The polls tell of an outage.
                logger.debug("No events from Prefect: %s", describe(error))
            self.expect_runs(math.inf)
            await asyncio.sleep(_SECONDS_TO_RECONNECT)

    def expect_runs(self, seconds: float) -> None:
        self._busy_until = time.monotonic() + seconds
        self._arrived.set()


class UpWorker(ProcessWorker):
    def __init__(self, pool: str, name: str, queues: list[str]) -> None:
        super().__init__(pool, queues, name, _PREFETCH_SECONDS)
        self._events, self._schedules = PoolEvents(), Schedules()

    @classmethod
    def __dispatch_key__(cls) -> str:
        """Its type stays `process`, whose key belongs to Prefect's own class."""
        return "greenroom"

    async def serve(self) -> None:
        async with get_client() as client:
            pool = await client.read_work_pool(self._work_pool_name)
        listening = asyncio.create_task(self._events.listen(pool.id))
        self._schedules.start()
        try:
            await self.start()
        finally:
            listening.cancel()

    async def get_and_submit_flow_runs(self) -> list[FlowRun]:
        await self._events.wait()
        return await super().get_and_submit_flow_runs()

    async def _submit_scheduled_flow_runs(
        self, flow_run_response: list[WorkerFlowRunResponse]
    ) -> list[FlowRun]:
        others = [
            each
            for each in flow_run_response
            if not await self._schedules.take(each.flow_run, self.work_pool, self.client)
        ]
        if len(flow_run_response) - len(others) >= _BACKLOG:
            self._events.expect_runs(_BUSY_SECONDS)
        return await super()._submit_scheduled_flow_runs(others)


def main(pool: str, name: str, *queues: str) -> None:
    lines = logging.StreamHandler()
    lines.setLevel(logging.INFO)
    lines.setFormatter(logging.Formatter("%(asctime)s | %(levelname)-7s | %(threadName)s - %(message)s"))
    progress.listen(lines)
    setup_signal_handlers_worker(os.getpid(), "the worker", print)
    gc.freeze()
    with suppress(KeyboardInterrupt):
        asyncio.run(UpWorker(pool, name, list(queues)).serve())


if __name__ == "__main__":
    main(*sys.argv[1:])
