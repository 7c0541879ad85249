"""The seam between Greenroom and a place that keeps bytes.

Keys have `/` between their parts. A prefix names whole parts, so `a/v1` never covers `a/v10`.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class StoredObject:
    bytes: int
    modified: datetime


class Store(Protocol):
    def uri(self, prefix: str) -> str: ...

    def upload(self, path: Path, key: str) -> None:
        """The key has the whole file, or what it had before."""

    def write(self, key: str, data: bytes) -> None:
        """The key has all the data, or what it had before."""

    def read(self, key: str) -> bytes | None: ...

    def digest(self, key: str) -> str:
        """The SHA-256 of what is stored now."""

    def link(self, existing: str, key: str) -> None:
        """Give an object a second key, which outlives the first, without moving its bytes."""

    def list(self, prefix: str) -> dict[str, StoredObject]:
        """The objects under a prefix, by the rest of their keys."""

    def delete(self, prefix: str) -> None:
        """Delete one object, or all under a prefix. Finding nothing is fine."""

    def lock(self, name: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Exclusive among all users of the store, until its holder ends. Yields whether it was taken."""
