"""Logs that processes append to, across their restarts. One that has grown large is rotated."""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 10 * 10**6
_KEPT = 3


def rotate_if_large(log: Path) -> None:
    """NAME.1 is the newest part. The log is copied and emptied, since its writers keep it open."""
    # A full disk must not stop whoever rotates in passing.
    with suppress(OSError), log.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if log.stat().st_size < MOST_BYTES:
            return
        with _part(log, 0).open("wb") as copy:
            shutil.copyfileobj(file, copy)
            file.truncate(0)
        for number in reversed(range(_KEPT)):
            with suppress(FileNotFoundError):
                _part(log, number).replace(_part(log, number + 1))


def rotate_logs(home: Path) -> None:
    for log in (*home.glob("logs/*.log"), home / "prefect" / "server.log"):
        rotate_if_large(log)


def read_log(log: Path) -> str:
    """With the part before, so that a rotation hides nothing recent."""
    return text_since(_part(log, 1), 0) + text_since(log, 0)


def end_of(log: Path) -> int:
    """Where the output of a process that starts now will begin."""
    rotate_if_large(log)
    return log.stat().st_size if log.exists() else 0


def text_since(log: Path, start: int) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(start if start <= log.stat().st_size else 0)
        return file.read().decode(errors="replace")
    return ""


def _part(log: Path, number: int) -> Path:
    return log.with_name(f"{log.name}.{number}")
