"""When requests are sent: by clients that wait for their answers, or at a rate that waits for nobody."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

# Sends the request with this index, and returns when it has been answered.
Send = Callable[[int], Coroutine[None, None, None]]

# Clients that start together stay in step, and their bursts would queue in this process.
_SECONDS_BETWEEN_CLIENTS = 0.001


@dataclass(frozen=True)
class ClosedLoop:
    """Each client sends its next request when its last is answered."""

    clients: int

    @property
    def at_once(self) -> int:
        return self.clients

    async def run(self, requests: int, send: Send) -> None:
        indices = iter(range(requests))

        async def client() -> None:
            for index in indices:
                await send(index)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(self.clients, requests)):
                group.create_task(client())
                await asyncio.sleep(_SECONDS_BETWEEN_CLIENTS)


@dataclass(frozen=True)
class OpenLoop:
    """Requests arrive at random, as independent users' do, whether or not earlier ones are answered."""

    rate: float

    @property
    def at_once(self) -> int:
        return max(1, round(self.rate))

    def arrivals(self, requests: int) -> list[float]:
        """A Poisson process, given its count: so even a short level has exactly its rate."""
        draw = random.Random(requests)
        return sorted(draw.uniform(0, requests / self.rate) for _ in range(requests))

    async def run(self, requests: int, send: Send) -> None:
        arrivals = self.arrivals(requests)
        start = time.perf_counter() - arrivals[0]
        async with asyncio.TaskGroup() as group:
            for index, arrival in enumerate(arrivals):
                await asyncio.sleep(start + arrival - time.perf_counter())
                group.create_task(send(index))


Pace = ClosedLoop | OpenLoop
