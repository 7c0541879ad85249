"""Spreading pieces of work over CPU cores or CUDA streams."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from greenroom.errors import GreenroomError

T = TypeVar("T")
R = TypeVar("R")

_MAX_STREAMS = 8
# Only torch's own allocator raises OutOfMemoryError. The driver, cuBLAS and cuSOLVER each have their words.
_OUT_OF_GPU_MEMORY = re.compile(r"CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED")


def piece_elements(device: torch.device) -> int:
    """Small enough for a CPU core's cache, or large enough to be worth a GPU's kernel launches."""
    return 1 << 24 if device.type == "cuda" else 1 << 19


def across_cores(work: Callable[[T], R], pieces: Sequence[T], device: torch.device) -> list[R]:
    """Cores do more with a piece each than by sharing every small operation. A GPU takes them in turn."""
    if device.type != "cpu":
        return [work(piece) for piece in pieces]
    return _in_threads(work, pieces, [None] * torch.get_num_threads())


def across_streams(work: Callable[[T], R], pieces: Sequence[T], device: torch.device) -> list[R]:
    """For work from file to file: on a GPU, one piece's copies overlap another's kernels."""
    if device.type != "cuda":
        return across_cores(work, pieces, device)
    return _in_threads(work, pieces, _streams(device)[: torch.get_num_threads()])


@contextmanager
def explaining_gpu_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_GPU_MEMORY.search(str(error)):
            raise
        raise GreenroomError(
            f"The GPU {device} ran out of memory. End other processes that use it, give q4 less calibration "
            "text, or choose another device with --device cuda:N or --device cpu (target.device for a submission)."
        ) from error


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Always the same ones, because torch keeps freed memory for each stream."""
    return [torch.cuda.Stream(device) for _ in range(_MAX_STREAMS)]


def _in_threads(
    work: Callable[[T], R], pieces: Sequence[T], streams: Sequence[torch.cuda.Stream | None]
) -> list[R]:
    cores = torch.get_num_threads()
    streams = streams[: max(1, len(pieces))]
    pending = iter(enumerate(pieces))
    results: dict[int, R] = {}
    failed = threading.Event()

    def drain(stream: torch.cuda.Stream | None) -> None:
        torch.get_num_threads()  # A thread's first call resets its count, so that has to come first.
        torch.set_num_threads(cores // len(streams))
        try:
            with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
                while not failed.is_set() and (piece := next(pending, None)):
                    results[piece[0]] = work(piece[1])
        except BaseException:
            failed.set()
            raise

    pool = ThreadPoolExecutor(len(streams), thread_name_prefix="quantize")
    try:
        list(pool.map(drain, streams))
    finally:
        failed.set()  # After Ctrl-C, no further piece starts.
        pool.shutdown()
        torch.set_num_threads(cores)
    return [results[index] for index in range(len(pieces))]
