"""What jobs and services write: the lines by which a job reports to its run, and the files that keep logs."""

import fcntl
import json
import logging
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from greenroom import errors
from greenroom.system import progress

logger = logging.getLogger(__name__)

_MARK = "greenroom "
MOST_BYTES = 10 * 10**6
_KEPT = 3


def send_logs() -> None:
    """In the job: send the library's log and progress to whoever reads the output."""
    progress.listen(_Sender())


def send_error(error: BaseException) -> None:
    _send(error=type(error).__name__, message=errors.describe(error))


class Receiver:
    """In the waiting run: logs what the job sent as if it had happened here."""

    def __init__(self) -> None:
        self.error: errors.GreenroomError | None = None
        self.other_lines: list[str] = []
        self._unfinished = ""

    def feed(self, output: str) -> None:
        *lines, self._unfinished = (self._unfinished + output).split("\n")
        for line in filter(None, lines):
            if not line.startswith(_MARK):
                self.other_lines = [*self.other_lines[-20:], line]
                continue
            with suppress(ValueError):
                self._receive(json.loads(line.removeprefix(_MARK)))

    def _receive(self, content: dict[str, Any]) -> None:
        if "progress" in content:
            progress.report(**content["progress"])
        elif "error" in content:
            self.error = getattr(errors, content["error"], errors.GreenroomError)(content["message"])
        else:
            logger.log(content["level"], "%s", content["message"])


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


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if step := progress.progress_of(record):
            _send(progress=asdict(step))
        elif record.levelno >= logging.INFO:
            _send(level=record.levelno, message=record.getMessage())


def _send(**content: Any) -> None:
    print(f"\n{_MARK}{json.dumps(content)}\n", end="", flush=True)


def _part(log: Path, number: int) -> Path:
    return log.with_name(f"{log.name}.{number}")
