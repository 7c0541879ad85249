"""A source: a model's files at one moment, so that a branch which moves cannot mix two commits."""

import shutil
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from greenroom.digests import digest_file
from greenroom.errors import GreenroomError
from greenroom.schema import Value

MAX_FILES = 50_000
# The files that mark a folder as a model's.
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


class SourceFile(Value):
    bytes: int
    sha256: str | None = None
    # Git's name for the content, which the Hub lists even where it has no SHA-256.
    blob_id: str | None = None


class Source(Value):
    """File names are relative to the model's own folder: `subfolder`, if there is one."""

    location: str
    commit: str | None = None
    subfolder: str | None = None
    files: dict[str, SourceFile]

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Up to `length` bytes of a file, without fetching the rest."""

    @abstractmethod
    def _fetch(self, name: str, destination: Path) -> None: ...

    @abstractmethod
    def _mismatch(self, name: str) -> GreenroomError: ...

    def read_whole(self, name: str) -> bytes:
        return self.read(name, 0, self.files[name].bytes)

    def download(self, name: str, folder: Path) -> str:
        """Put a checked copy of the file in `folder`, and return its SHA-256."""
        expected, destination = self.files[name], folder / name
        staging = folder / f".{name}.partial"
        staging.mkdir(parents=True, exist_ok=True)
        try:
            fetched = staging / self.path_of(name)
            self._fetch(name, staging)
            sha256 = digest_file(fetched)
            if fetched.stat().st_size != expected.bytes or expected.sha256 not in (None, sha256):
                raise self._mismatch(name)
            fetched.replace(destination)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return sha256

    def path_of(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def only(self, names: Iterable[str]) -> Self:
        return self.model_copy(update={"files": {name: self.files[name] for name in names}})

    def with_digests(self, sha256: dict[str, str]) -> Self:
        names = sha256.keys() & self.files.keys()
        known = {name: self.files[name].model_copy(update={"sha256": sha256[name]}) for name in names}
        return self.model_copy(update={"files": self.files | known})
