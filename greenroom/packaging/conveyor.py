"""Overlapping a build's steps: one thread downloads ahead and one uploads behind, within a budget of bytes."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from types import TracebackType
from typing import Self

from greenroom.packaging.parcels import Parcel, least_room


class Conveyor:
    """Yields each parcel once it is downloaded. The caller converts it, and then calls `pass_on`.

    After a failure, what has been passed on is still uploaded, so that a rerun finds it.
    """

    def __init__(self, parcels: Sequence[Parcel], budget: int, download: Callable[[str], object]) -> None:
        assert budget >= least_room(parcels)
        self._parcels, self._download = parcels, download
        self._room, self._is_closed, self._changed = budget, False, threading.Condition()
        self._arrivals: SimpleQueue[Parcel | BaseException] = SimpleQueue()
        self._departures: SimpleQueue[tuple[Parcel, Callable[[], object]] | None] = SimpleQueue()
        self._upload_failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._threads = [_start(self._download_all), _start(self._upload_all)]
        return self

    def __iter__(self) -> Iterator[Parcel]:
        for _ in self._parcels:
            arrival = self._arrivals.get()
            if self._upload_failure:
                raise self._upload_failure
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival

    def pass_on(self, parcel: Parcel, upload: Callable[[], object]) -> None:
        """The parcel's spent sources are deleted by now, and `upload` deletes its output."""
        self._give_back(parcel.bytes_spent)
        self._departures.put((parcel, upload))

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
            for parcel in self._parcels:
                if not self._take(parcel.bytes_taken):
                    return
                for name in parcel.downloads:
                    self._download(name)
                self._arrivals.put(parcel)
        except BaseException as error:
            self._arrivals.put(error)

    def _upload_all(self) -> None:
        try:
            while departure := self._departures.get():
                parcel, upload = departure
                upload()
                self._give_back(parcel.bytes_uploaded)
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
