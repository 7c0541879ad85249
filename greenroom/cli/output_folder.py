"""A model's folder that gets its files only once all of them are made."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from greenroom.digests import key_of
from greenroom.errors import BadInputError, GreenroomError
from greenroom.hub.source import CONFIG


@contextmanager
def becoming(out: Path) -> Iterator[tuple[Path, Path]]:
    """A folder for downloads, and one whose files appear in `out` if all goes well."""
    with _staging_for(out) as staging:
        downloads, built = staging / "source", staging / "built"
        for left_by_a_killed_run in (downloads, built):
            shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
        try:
            yield downloads, built
            out.mkdir(parents=True, exist_ok=True)
            for path in sorted(built.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(out / path.name)
        except OSError as error:
            raise GreenroomError(
                f"Cannot write {out}: {error}. Make room, or name another folder."
            ) from error


@contextmanager
def _staging_for(out: Path) -> Iterator[Path]:
    """Named after `out`, so that the same command finds what a killed one has left."""
    name = f".greenroom-{key_of(str(out.absolute()))[:8]}"
    try:
        if os.path.lexists(out) and not (out.is_dir() and all(path.name == name for path in out.iterdir())):
            raise BadInputError(f"{out} exists and is not an empty folder. Name a new one.")
        # The nearest folder that exists is on OUT's file system, even where OUT is a mount point.
        staging = next(folder for folder in (out, *out.absolute().parents) if folder.exists()) / name
        staging.mkdir(mode=0o700, exist_ok=True)
        lock = filelock.FileLock(staging / "lock")
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BadInputError(
            f"Another command is writing {out}. Wait for it, or name another folder."
        ) from None
    except OSError as error:
        raise BadInputError(f"Cannot write to {out}: {error.strerror}. Name another folder.") from None
    try:
        yield staging
    finally:
        lock.release()  # First, as NFS keeps a folder while a file in it is open.
        shutil.rmtree(staging, ignore_errors=True)
