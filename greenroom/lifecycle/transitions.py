"""Deactivate, activate and tear down. Each looks at what is there, and does what is missing.

The status changes before anything is removed: if we are killed between the two, the reaper finishes.
"""

import logging
from typing import Literal

from greenroom.errors import BadInputError, describe
from greenroom.lifecycle import runs
from greenroom.lifecycle.artifacts import release_artifact
from greenroom.lifecycle.protection import NeededError, needed_live, needed_stored
from greenroom.lifecycle.service import start_service
from greenroom.registry.record import AUTOMATIC, Record
from greenroom.registry.registry import Registry
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)

Retired = Literal["inactive", "torndown"]

_SOURCES = {"inactive": ("deployed",), "torndown": ("deployed", "inactive", "failed")}
# Asked in the transaction that changes the status, so that no promotion or new blend comes in between.
_NEEDED = {"inactive": needed_live, "torndown": needed_stored}


def deactivate(registry: Registry, submission_id: str, *, by: str, why: str, force: bool = False) -> Record:
    """Stop the service and keep the artifact."""
    return _on_request(registry, submission_id, "inactive", by, why, force)


def teardown(registry: Registry, submission_id: str, *, by: str, why: str, force: bool = False) -> Record:
    """Stop the service and delete the artifact, unless another submission shares it."""
    return _on_request(registry, submission_id, "torndown", by, why, force)


def retire_unless_spared(registry: Registry, seen: Record, status: Retired, why: str) -> bool:
    """What was decided on `seen`. False if it is pinned, worked on or needed, or its status has changed since."""
    is_spared = False

    def change(record: Record) -> Record:
        nonlocal is_spared
        is_spared = bool(
            record.pinned
            or record.runs
            or record.history != seen.history
            or record.submission_id in _NEEDED[status](registry)
        )
        return record if is_spared else _moved(record, status, AUTOMATIC, why)

    record = registry.update(seen.submission_id, change)
    if not is_spared:
        _clear_away(registry, record, status)
    return not is_spared


def note_lost_service(registry: Registry, submission_id: str) -> Record:
    why = "its service was no longer running"
    record = registry.update(submission_id, lambda record: _moved(record, "inactive", AUTOMATIC, why))
    return _clear_away(registry, record, "inactive")


def needs_activation(registry: Registry, submission_id: str) -> bool:
    """False if it is deployed and running. One that cannot be activated is refused."""
    record = registry.get(submission_id)
    if record.status == "deployed" and record.blend:
        return False
    if record.status == "deployed":
        presence = open_target(record.settings).survey().get(submission_id)
        if presence and presence.has_service:
            return False
        note_lost_service(registry, submission_id)
    elif record.status != "inactive":
        remedy = (
            "Wait for its run" if record.status == "pending" else f"Use `greenroom resubmit {submission_id}`"
        )
        raise BadInputError(f"{submission_id} is {record.status}, so it cannot be activated. {remedy}.")
    return True


def activate(registry: Registry, submission_id: str, *, by: str, why: str) -> Record:
    """Start an inactive submission's service again."""
    if registry.get(submission_id).blend:
        return registry.update(submission_id, lambda record: record.moved_to("deployed", by=by, why=why))
    record = runs.begin(registry, submission_id, "activate", None)
    try:
        with runs.heartbeat(registry, submission_id, "activate"):
            logger.info("Starting the service of %s", submission_id)
            url = start_service(registry, record).service_url
        registry.update(
            submission_id,
            lambda record: record.moved_to("deployed", by=by, why=why, service_url=url).changed(error=None),
        )
    except BaseException as error:
        runs.abort(registry, submission_id, "activate", describe(error))
        raise
    finally:
        runs.end(registry, submission_id, "activate")
    return registry.get(submission_id)


def _on_request(
    registry: Registry, submission_id: str, status: Retired, by: str, why: str, force: bool
) -> Record:
    def change(record: Record) -> Record:
        need = _NEEDED[status](registry).get(submission_id)
        if need and not force:
            raise NeededError(submission_id, need)
        return _moved(record, status, by, f"{why} (with --force)" if need else why)

    return _clear_away(registry, registry.update(submission_id, change), status)


def _moved(record: Record, status: Retired, by: str, why: str) -> Record:
    if record.status == "pending" or "activate" in record.runs:
        raise BadInputError(
            f"{record.submission_id} is still being deployed. Wait, or cancel its run with Ctrl-C or in Prefect."
        )
    return record.moved_to(status, by=by, why=why) if record.status in _SOURCES[status] else record


def _clear_away(registry: Registry, record: Record, status: Retired) -> Record:
    if not record.blend:
        open_target(record.settings).remove(record.submission_id)
    if status == "torndown":
        release_artifact(registry, record)
    return record
