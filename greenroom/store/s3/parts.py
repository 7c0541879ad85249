"""A large object moves in parts, several at once."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TypeVar

from greenroom import progress

T = TypeVar("T")

_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Part:
    number: int
    start: int
    bytes: int

    @property
    def range(self) -> str:
        return f"bytes={self.start}-{self.start + self.bytes - 1}"


def split(total: int, part_bytes: int) -> list[Part]:
    size = max(part_bytes, math.ceil(total / _MOST_PARTS))
    return [Part(n, start, min(size, total - start)) for n, start in enumerate(range(0, total, size), 1)]


def move_parts(parts: list[Part], move: Callable[[Part], T], at_once: int, label: str) -> list[T]:
    """After a failure no further part starts, and those in flight finish."""
    done, total = 0, sum(part.bytes for part in parts)
    pool = ThreadPoolExecutor(at_once)
    try:
        moves = {pool.submit(move, part): part for part in parts}
        for moved in as_completed(moves):
            moved.result()
            done += moves[moved].bytes
            progress.report(label, done, total, "bytes")
    finally:
        pool.shutdown(cancel_futures=True)
    return [moved.result() for moved in moves]
