"""Whether a deployed submission's service still answers, and when one that is lost may be started again."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from greenroom.formats.schema import FrozenModel
from greenroom.storage.records.record import Record, now
from greenroom.storage.registry.platform import read_value, write_value
from greenroom.storage.registry.registry import Registry
from greenroom.system.users import AUTOMATIC
from greenroom.targets.factory import open_target

GONE = "its service was no longer running"
FROZEN = "its service had stopped answering"

# A service answers its health check beside any amount of work, but its machine may be swapping.
_PATIENCE_SECONDS = 25
_SECONDS_BETWEEN_LOOKS = 2

_RESTARTS = "restarts"
_FIRST_DELAY = timedelta(seconds=5)
_LONGEST_DELAY = timedelta(minutes=5)
# One that has served for this long is not in a loop.
_STEADY = timedelta(minutes=1)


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


class _Tries(FrozenModel):
    """To start a service again. They are in the registry, so all who restart services back off together."""

    # Since it was last steady.
    count: int = 0
    # When the latest began, or failed.
    at: datetime | None = None


def noted_lost(registry: Registry) -> list[str]:
    """Those that have been lost, so that no one need search all inactive records for them."""
    return list(_read(registry))


def note_lost(registry: Registry, submission_id: str) -> None:
    _change(registry, submission_id, lambda tries: tries)


def forget_lost(registry: Registry, submission_id: str) -> None:
    _change(registry, submission_id, lambda _: None)


def note_failed_start(registry: Registry, submission_id: str) -> None:
    _change(registry, submission_id, lambda tries: _Tries(count=tries.count, at=now()))


def take_turn(registry: Registry, record: Record) -> int | None:
    """Which try in a row this is, from 1. None while it is too early, so of two who ask, one gets it."""
    seen = _read(registry).get(record.submission_id, _Tries())
    count = 0 if _was_steady(record, seen) else seen.count
    if count and seen.at and now() < seen.at + min(_FIRST_DELAY * 2 ** min(count - 1, 10), _LONGEST_DELAY):
        return None
    ours = _Tries(count=count + 1, at=now())
    taken = _change(registry, record.submission_id, lambda tries: ours if tries == seen else tries)
    return ours.count if taken is ours else None


def _was_steady(record: Record, tries: _Tries) -> bool:
    began, ended = record.history[-2:]
    is_since = tries.at is None or tries.at < ended.at
    return is_since and began.status == "deployed" and ended.at - began.at >= _STEADY


def _change(
    registry: Registry, submission_id: str, change: Callable[[_Tries], _Tries | None]
) -> _Tries | None:
    with registry.database.writing() as connection:
        every = _read(registry)
        if tries := change(every.pop(submission_id, _Tries())):
            every[submission_id] = tries
        write_value(
            connection, _RESTARTS, {name: each.model_dump(mode="json") for name, each in every.items()}
        )
    return tries


def _read(registry: Registry) -> dict[str, _Tries]:
    return {
        name: _Tries.model_validate(each) for name, each in (read_value(registry, _RESTARTS) or {}).items()
    }
