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


def progress_of(record: logging.LogRecord) -> Progress | None:
    return getattr(record, "progress", None)
