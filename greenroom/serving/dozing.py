"""Models that give their memory back while nobody asks, and load again for the next request."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import aclosing, asynccontextmanager
from typing import Generic, TypeVar

from greenroom.errors import GreenroomError, describe
from greenroom.serving.engine import Deltas, Engine, Prediction, Sampling
from greenroom.serving.memory import release_freed_memory
from greenroom.serving.reward import RewardModel

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Dozing(Generic[T]):
    def __init__(self, what: str, load: Callable[[], T], idle_seconds: float, compute: Executor) -> None:
        self._what, self._load, self._idle_seconds = what, load, idle_seconds
        self._loaded: T | None = load()
        self._users, self._idle_since = 0, time.monotonic()
        self._state = threading.Lock()
        # Its one thread also does the waking: loading changes torch's default dtype for the whole process.
        self._compute = compute
        threading.Thread(target=self._watch, daemon=True).start()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[T]:
        with self._state:
            self._users += 1
        try:
            yield self._loaded or await asyncio.get_running_loop().run_in_executor(self._compute, self._wake)
        finally:
            with self._state:
                self._users, self._idle_since = self._users - 1, time.monotonic()

    def _wake(self) -> T:
        try:
            self._loaded = loaded = self._loaded or self._load()
        except Exception as error:  # Whatever the cause, it is not the fault of this request.
            raise GreenroomError(f"Cannot load {self._what} again: {describe(error)}") from error
        return loaded

    def _watch(self) -> None:
        while True:
            time.sleep(self._idle_seconds / 10)
            with self._state:
                if (
                    self._users
                    or not self._loaded
                    or time.monotonic() - self._idle_since < self._idle_seconds
                ):
                    continue
                self._loaded = None
            release_freed_memory()
            logger.info("Unloaded %s after %g idle seconds.", self._what, self._idle_seconds)


class DozingEngine(Dozing[Engine]):
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Deltas:
        async with self.awake() as engine, aclosing(engine.generate(prompt, sampling)) as deltas:
            async for delta in deltas:
                yield delta

    async def predict(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Prediction]:
        async with self.awake() as engine:
            return await engine.predict(prompt, reply)


class DozingReward(Dozing[RewardModel]):
    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        async with self.awake() as reward:
            return await reward.score(context, candidates)
