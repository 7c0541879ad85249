"""Threads that each read, compute and write a piece of their own, so that the three overlap."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from greenroom.errors import GreenroomError

T = TypeVar("T")
R = TypeVar("R")

_MAX_GPU_STREAMS = 8


def piece_elements(device: torch.device) -> int:
    """Small enough for a CPU core's cache, or large enough to be worth a GPU's kernel launches."""
    return 1 << 24 if device.type == "cuda" else 1 << 18


def in_parallel(work: Callable[[T], R], pieces: Sequence[T], device: torch.device) -> list[R]:
    """Each thread has one core, or one CUDA stream. So no result depends on the number of threads."""
    cores = torch.get_num_threads()
    pending = iter(enumerate(pieces))
    results: dict[int, R] = {}
    stop = threading.Event()

    def drain() -> None:
        torch.get_num_threads()  # A thread's first call resets its count, so that has to come first.
        torch.set_num_threads(1)
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        try:
            with torch.inference_mode(), torch.cuda.stream(stream):
                while not stop.is_set() and (piece := next(pending, None)):
                    results[piece[0]] = work(piece[1])
        finally:
            stop.set()
            if stream:
                stream.synchronize()

    if device.type == "cuda":
        torch.cuda.synchronize(device)  # The new streams may read what this one has yet to write.
    threads = min(cores, _MAX_GPU_STREAMS) if device.type == "cuda" else cores
    try:
        with ThreadPoolExecutor(threads, thread_name_prefix="quantize") as pool:
            try:
                for future in [pool.submit(drain) for _ in range(min(threads, len(pieces)))]:
                    future.result()
            finally:
                stop.set()
    finally:
        torch.set_num_threads(cores)
    return [results[index] for index in range(len(pieces))]


@contextmanager
def explaining_gpu_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise GreenroomError(
            f"The GPU {device} ran out of memory. End other processes that use it, pick a larger one with "
            "--device cuda:N, give q4 less calibration text, or use --device cpu."
        ) from error
