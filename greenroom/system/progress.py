"""Progress of long work. It travels as log records, so the work need not know who is watching."""

import logging
from dataclasses import dataclass
from typing import Literal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    label: str
    done: int
    total: int
    unit: Literal["bytes", "items"] = "items"


def report(label: str, done: int, total: int, unit: Literal["bytes", "items"] = "items") -> None:
    logger.debug("%s: %d of %d", label, done, total, extra={"progress": Progress(label, done, total, unit)})


def listen(handler: logging.Handler) -> None:
    """Send the library's log lines and progress to this handler, and no longer to the root logger's."""
    library = logging.getLogger("greenroom")
    library.setLevel(logging.DEBUG)
    library.propagate = False
    library.addHandler(handler)


def progress_of(record: logging.LogRecord) -> Progress | None:
    return getattr(record, "progress", None)
