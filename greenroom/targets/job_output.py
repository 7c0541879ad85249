"""How a job's log, progress and error reach the run that waits for it: as JSON lines in its output."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from greenroom import errors, progress

logger = logging.getLogger(__name__)

_MARK = "greenroom "


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if step := progress.progress_of(record):
            _send(progress=asdict(step))
        elif record.levelno >= logging.INFO:
            _send(level=record.levelno, message=record.getMessage())


def send_logs() -> None:
    """In the job: send the library's log and progress to whoever reads the output."""
    library = logging.getLogger("greenroom")
    library.setLevel(logging.DEBUG)
    library.propagate = False
    library.addHandler(_Sender())


def send_error(error: BaseException) -> None:
    _send(error=type(error).__name__, message=errors.describe(error))


def _send(**content: Any) -> None:
    print(f"\n{_MARK}{json.dumps(content)}\n", end="", flush=True)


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
