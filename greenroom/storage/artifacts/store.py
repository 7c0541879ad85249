"""The seam between Greenroom and a place that keeps bytes.

Keys have `/` between their parts. A prefix names whole parts, so `a/v1` never covers `a/v10`.
"""

import builtins
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Protocol

# How long the finished shards and parts of unfinished work wait for a rerun.
KEEP_UNFINISHED = timedelta(days=1)


@dataclass(frozen=True)
class StoredObject:
    bytes: int
    modified: datetime
    # Equal for objects that share their bytes, in a store that has hard links.
    inode: int | None = None


class Store(Protocol):
    def uri(self, prefix: str) -> str: ...

    def upload(self, path: Path, key: str) -> str:
        """The key has the whole file, checked on arrival, or what it had before. Returns its SHA-256."""

    def download(self, key: str, path: Path) -> None: ...

    def write(self, key: str, data: bytes) -> None:
        """The key has all the data, or what it had before."""

    def read(self, key: str) -> bytes | None: ...

    def digest(self, key: str) -> str:
        """The SHA-256 of what is stored now. A store that guards its own bytes need not read them."""

    def link(self, existing: str, key: str) -> None:
        """Give an object a second key, which outlives the first, without fetching its bytes."""

    def list(self, prefix: str) -> dict[str, StoredObject]:
        """The objects under a prefix, by the rest of their keys."""

    def delete(self, prefix: str) -> None:
        """Delete one object, or all under a prefix. Finding nothing is fine."""

    def tidy(self) -> builtins.list[str]:
        """Drop what broken transfers have left out of sight of `list`, and name it."""

    def lock(self, name: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Exclusive among all users of the store, until its holder ends. Yields whether it was taken."""


def checked_key(key: str) -> str:
    if any(part in ("", ".", "..") for part in key.split("/")):
        raise ValueError(f"{key!r} is not a key inside the store")
    return key
