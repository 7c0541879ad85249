"""A job's working folder: in shared memory where there is room, else on disk."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from greenroom.digests import key_of
from greenroom.errors import GreenroomError
from greenroom.home import home, make_folder
from greenroom.units import format_bytes

logger = logging.getLogger(__name__)

# Shared memory is memory: the quantizer needs some beside the files.
_WORKING_MEMORY = 1_000_000_000


@contextmanager
def scratch_folder(owner: str, needed_bytes: int, shared_memory: str = "/dev/shm") -> Iterator[Path]:
    in_memory, on_disk = _places(owner, shared_memory)
    remove_scratch(owner, shared_memory)
    if (room := _room_in(Path(shared_memory))) >= needed_bytes:
        folder = in_memory
    elif (free := shutil.disk_usage(make_folder(on_disk.parent)).free) >= needed_bytes:
        folder = on_disk
        logger.warning(
            "Working on disk: %s has room for %s, and %s is needed",
            *(shared_memory, format_bytes(room), format_bytes(needed_bytes)),
        )
    else:
        raise GreenroomError(
            f"Packaging needs {format_bytes(needed_bytes)}, but {shared_memory} has room for "
            f"{format_bytes(room)} and {on_disk.parent} for {format_bytes(free)}. Make room in either."
        )
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        remove_scratch(owner, shared_memory)


def remove_scratch(owner: str, shared_memory: str) -> None:
    for folder in _places(owner, shared_memory):
        shutil.rmtree(folder, ignore_errors=True)


def _places(owner: str, shared_memory: str) -> tuple[Path, Path]:
    # Every home on the machine has the same shared memory, and may have the same submission ids.
    return Path(shared_memory, f"greenroom-{owner}-{key_of(str(home()))[:8]}"), home() / "scratch" / owner


def _room_in(folder: Path) -> int:
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return 0
    return max(0, min(shutil.disk_usage(folder).free, psutil.virtual_memory().available - _WORKING_MEMORY))
