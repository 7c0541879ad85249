"""The store as a folder. An artifact in it is a folder that transformers loads."""

import builtins
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import filelock

from greenroom.errors import GreenroomError, TransientError
from greenroom.storage.artifacts.store import StoredObject, checked_key
from greenroom.system.digests import digest_file
from greenroom.system.home import make_folder

logger = logging.getLogger(__name__)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def uri(self, prefix: str) -> str:
        return self._path(prefix).as_uri()

    def upload(self, path: Path, key: str) -> str:
        sha256 = digest_file(path)
        with self._replacing(key) as partial:
            shutil.copyfile(path, partial)
            if digest_file(partial) != sha256:
                raise TransientError(f"{path.name} was damaged on its way into {self._root}. Check the disk.")
        return sha256

    def download(self, key: str, path: Path) -> None:
        try:
            shutil.copyfile(self._path(key), path)
        except OSError as error:
            raise GreenroomError(f"Cannot copy {self._path(key)} to {path}: {error.strerror}.") from error

    def write(self, key: str, data: bytes) -> None:
        with self._replacing(key) as partial:
            partial.write_bytes(data)

    def read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def digest(self, key: str) -> str:
        return digest_file(self._path(key))

    def link(self, existing: str, key: str) -> None:
        with self._replacing(key) as partial:
            try:
                partial.hardlink_to(self._path(existing))
            except OSError:  # Some file systems have no hard links.
                shutil.copyfile(self._path(existing), partial)

    def list(self, prefix: str) -> dict[str, StoredObject]:
        folder, found = self._path(prefix), {}
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    modified = datetime.fromtimestamp(status.st_mtime, UTC)
                    key = path.relative_to(folder).as_posix()
                    found[key] = StoredObject(status.st_size, modified, status.st_ino)
        return found

    def delete(self, prefix: str) -> None:
        path = self._path(prefix)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def tidy(self) -> builtins.list[str]:
        return []

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        lock = filelock.FileLock(make_folder(self._root / "locks") / name)
        with suppress(filelock.Timeout):
            lock.acquire(timeout=1 if wait else 0)
        if wait and not lock.is_locked:
            logger.info("Waiting for another run that works on the same weights")
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _path(self, key: str) -> Path:
        return self._root / checked_key(key)

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        path = self._path(key)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise GreenroomError(
                f"Cannot write {key} to the store in {self._root}: {error.strerror}. "
                "Make room there, or set store.path to another folder."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()
