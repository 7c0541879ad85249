"""A service's memory: unloading models that nobody asks, and what the allocator keeps or gives back."""

import asyncio
import ctypes
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import aclosing, asynccontextmanager
from typing import Generic, TypeVar

from greenroom.errors import GreenroomError, describe
from greenroom.serving.engine import Deltas, Engine, Prediction, Sampling
from greenroom.serving.reward import RewardModel

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


class IdleUnloader(Generic[T]):
    """Holds a model until it has been idle for long, and loads it again for the next request."""

    def __init__(self, what: str, load: Callable[[], T], idle_seconds: float, compute: Executor) -> None:
        self._what, self._load, self._idle_seconds = what, load, idle_seconds
        self._loaded: T | None = load()
        self._users, self._idle_since = 0, time.monotonic()
        self._state = threading.Lock()
        # Its one thread also loads it again: loading changes torch's default dtype for the whole process.
        self._compute = compute
        threading.Thread(target=self._watch, daemon=True).start()

    @asynccontextmanager
    async def loaded(self) -> AsyncIterator[T]:
        with self._state:
            self._users += 1
        try:
            loop = asyncio.get_running_loop()
            yield self._loaded or await loop.run_in_executor(self._compute, self._reload)
        finally:
            with self._state:
                self._users, self._idle_since = self._users - 1, time.monotonic()

    def _reload(self) -> T:
        try:
            self._loaded = loaded = self._loaded or self._load()
        except Exception as error:  # Whatever the cause, it is not the fault of this request.
            raise GreenroomError(f"Cannot load {self._what} again: {describe(error)}") from error
        return loaded

    def _watch(self) -> None:
        while True:
            time.sleep(self._idle_seconds / 10)
            with self._state:
                is_idle = not self._users and time.monotonic() - self._idle_since >= self._idle_seconds
                if not (is_idle and self._loaded):
                    continue
                self._loaded = None
            release_freed_memory()
            logger.info("Unloaded %s after %g idle seconds.", self._what, self._idle_seconds)


class UnloadingEngine(IdleUnloader[Engine]):
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Deltas:
        async with self.loaded() as engine, aclosing(engine.generate(prompt, sampling)) as deltas:
            async for delta in deltas:
                yield delta

    async def predict(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Prediction]:
        async with self.loaded() as engine:
            return await engine.predict(prompt, reply)


class UnloadingReward(IdleUnloader[RewardModel]):
    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        async with self.loaded() as reward:
            return await reward.score(context, candidates)


def reuse_freed_memory() -> None:
    """glibc hands each layer's temporaries back at once, and faulting them in again takes a quarter of the time."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_MMAP_THRESHOLD, 32 * 2**20)
        set_option(_TRIM_THRESHOLD, 256 * 2**20)
        # The arenas of other threads heed no threshold.
        set_option(_ARENA_MAX, 1)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each prompt length. Its default of 1024 pins hundreds of MB, and saves little time."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def release_freed_memory() -> None:
    gc.unfreeze()
    gc.collect()
    # What is left stays for good, so later collections need not look at it.
    gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    # glibc keeps what loading has freed, about a tenth of a small service, until it is told not to.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
