"""Overlapping a build's steps: one thread downloads ahead and one uploads behind, within a budget of bytes."""

import contextvars
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, get_args

from greenroom.packaging.shards import ShardPlan, min_scratch_bytes
from greenroom.storage.records.stages import Stage

T = TypeVar("T")
Step = Literal["download", "quantize", "damage", "upload"]
STEPS: tuple[Step, ...] = get_args(Step)

Runner = Callable[[Step, str, Callable[[], Any]], Any]


class TransferPipeline:
    """Yields each parcel once it is downloaded. The caller converts it, and then calls `upload_in_background`.

    After a failure, what has been passed on is still uploaded, so that a rerun finds it.
    """

    def __init__(
        self, shard_plans: Sequence[ShardPlan], budget: int, download: Callable[[str], object]
    ) -> None:
        assert budget >= min_scratch_bytes(shard_plans)
        self._parcels, self._download = shard_plans, download
        self._room, self._is_closed, self._changed = budget, False, threading.Condition()
        self._arrivals: SimpleQueue[ShardPlan | BaseException] = SimpleQueue()
        self._departures: SimpleQueue[tuple[ShardPlan, Callable[[], object]] | None] = SimpleQueue()
        self._upload_failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._threads = [_start(self._download_all), _start(self._upload_all)]
        return self

    def __iter__(self) -> Iterator[ShardPlan]:
        for _ in self._parcels:
            arrival = self._arrivals.get()
            if self._upload_failure:
                raise self._upload_failure
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival

    def upload_in_background(self, shard_plan: ShardPlan, upload: Callable[[], object]) -> None:
        """The parcel's spent sources are deleted by now, and `upload` deletes its output."""
        self._give_back(shard_plan.bytes_spent)
        self._departures.put((shard_plan, upload))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._departures.put(None)
        if error is None or isinstance(error, Exception):  # A signal waits for no transfer.
            for thread in self._threads:
                thread.join()
        if error is None and self._upload_failure:
            raise self._upload_failure

    def _download_all(self) -> None:
        try:
            for shard_plan in self._parcels:
                if not self._take(shard_plan.bytes_taken):
                    return
                for name in shard_plan.downloads:
                    self._download(name)
                self._arrivals.put(shard_plan)
        except BaseException as error:
            self._arrivals.put(error)

    def _upload_all(self) -> None:
        try:
            while departure := self._departures.get():
                shard_plan, upload = departure
                upload()
                self._give_back(shard_plan.bytes_uploaded)
        except BaseException as error:
            self._upload_failure = error
            self._arrivals.put(error)

    def _take(self, size: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._room >= size or self._is_closed)
            self._room -= size
            return not self._is_closed

    def _give_back(self, size: int) -> None:
        with self._changed:
            self._room += size
            self._changed.notify()


def _start(work: Callable[[], None]) -> threading.Thread:
    # With the caller's context, so that a step which is a Prefect task finds its flow run.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    return thread


"""Carries out a step's work on one subject, such as a file. It may try more than once."""


class Steps:
    """Steps overlap, so each one's time is the time that it was busy, and they add up to more than the build's."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._seconds: defaultdict[Step, float] = defaultdict(float)
        self._attempts: dict[Step, Counter[str]] = {step: Counter() for step in STEPS}

    def run(self, step: Step, subject: str, work: Callable[[], T]) -> T:
        def attempt() -> T:
            self._attempts[step][subject] += 1
            with self._timing(step):
                return work()

        result: T = self._runner(step, subject, attempt)
        return result

    def account(self) -> tuple[Stage, ...]:
        return tuple(
            Stage(name=step, seconds=round(self._seconds[step], 2), attempts=max(attempts.values()))
            for step, attempts in self._attempts.items()
            if attempts
        )

    @contextmanager
    def _timing(self, step: Step) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[step] += time.monotonic() - start
