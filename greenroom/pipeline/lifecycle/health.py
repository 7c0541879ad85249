"""Whether a deployed submission's service is still there, and answers."""

import time

from greenroom.storage.records.record import Record
from greenroom.system.users import AUTOMATIC
from greenroom.targets.factory import open_target

GONE = "its service was no longer running"
FROZEN = "its service had stopped answering"

# A service answers its health check beside any amount of work, but its machine may be swapping.
_PATIENCE_SECONDS = 30
_SECONDS_BETWEEN_LOOKS = 2


def why_down(record: Record) -> str | None:
    """GONE, FROZEN after some patience, or None."""
    target, owner = open_target(record.settings), record.submission_id
    end = time.monotonic() + _PATIENCE_SECONDS
    while not target.is_answering(owner, str(record.service_url)):
        if not ((resources := target.list_resources().get(owner)) and resources.has_service):
            return GONE
        if time.monotonic() >= end:
            return FROZEN
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return None


def restarts_itself(record: Record) -> bool:
    """The kubelet starts a dead or frozen container again. To replace its pod would only fetch the weights anew."""
    return record.settings.target.type == "kubernetes"


def is_lost(record: Record) -> bool:
    """It is inactive through nobody's decision."""
    change = record.history[-1]
    return (change.status, change.by) == ("inactive", AUTOMATIC) and change.why in (GONE, FROZEN)
