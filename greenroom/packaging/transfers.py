"""Overlapping a build's steps: one thread downloads ahead and one uploads behind, within a budget of bytes."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from greenroom.packaging.shards import ShardPlan, min_scratch_bytes


class TransferPipeline:
    """Yields each shard once it is downloaded. The caller converts it, and then calls `upload_in_background`.

    After a failure, what has been converted is still uploaded, so that a rerun finds it.
    """

    def __init__(self, plans: Sequence[ShardPlan], budget: int, download: Callable[[str], object]) -> None:
        assert budget >= min_scratch_bytes(plans)
        self._shards, self._download = plans, download
        self._room, self._is_closed, self._changed = budget, False, threading.Condition()
        self._downloaded: SimpleQueue[ShardPlan | BaseException] = SimpleQueue()
        self._to_upload: SimpleQueue[tuple[ShardPlan, Callable[[], object]] | None] = SimpleQueue()
        self._upload_failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._threads = [_start(self._download_all), _start(self._upload_all)]
        return self

    def __iter__(self) -> Iterator[ShardPlan]:
        for _ in self._shards:
            downloaded = self._downloaded.get()
            if self._upload_failure:
                raise self._upload_failure
            if isinstance(downloaded, BaseException):
                raise downloaded
            yield downloaded

    def upload_in_background(self, shard: ShardPlan, upload: Callable[[], object]) -> None:
        """The shard's spent sources are deleted by now, and `upload` deletes its output."""
        self._give_back(shard.bytes_spent)
        self._to_upload.put((shard, upload))

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._to_upload.put(None)
        if error is None or isinstance(error, Exception):  # A signal waits for no transfer.
            for thread in self._threads:
                thread.join()
        if error is None and self._upload_failure:
            raise self._upload_failure

    def _download_all(self) -> None:
        try:
            for shard in self._shards:
                if not self._take(shard.bytes_taken):
                    return
                for name in shard.downloads:
                    self._download(name)
                self._downloaded.put(shard)
        except BaseException as error:
            self._downloaded.put(error)

    def _upload_all(self) -> None:
        try:
            while converted := self._to_upload.get():
                shard, upload = converted
                upload()
                self._give_back(shard.bytes_uploaded)
        except BaseException as error:
            self._upload_failure = error
            self._downloaded.put(error)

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
