"""Deactivate, activate and tear down. Each looks at what is there, and does what is missing.

The status changes before anything is removed: if we are killed between the two, the reaper finishes.
"""

import logging
import time
from typing import Literal

from greenroom.errors import BadInputError, GreenroomError, describe
from greenroom.pipeline.lifecycle import health, runs
from greenroom.pipeline.lifecycle.cache import release_artifact
from greenroom.pipeline.lifecycle.protection import InUseError, needed_live, needed_stored
from greenroom.pipeline.lifecycle.service import start_service
from greenroom.storage.records.record import Record
from greenroom.storage.registry.registry import Registry
from greenroom.system.users import AUTOMATIC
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


def retire_if_unused(registry: Registry, seen: Record, status: Retired, why: str) -> bool:
    """What was decided on `seen`. False if it is pinned, worked on or needed, or its status has changed since."""
    is_in_use = False

    def change(record: Record) -> Record:
        nonlocal is_in_use
        is_in_use = bool(
            record.pinned
            or record.runs
            or record.history != seen.history
            or record.submission_id in _NEEDED[status](registry)
        )
        return record if is_in_use else _moved(record, status, AUTOMATIC, why)

    record = registry.update(seen.submission_id, change)
    if not is_in_use:
        _remove_resources(registry, record, status)
    return not is_in_use


def set_pinned(registry: Registry, submission_id: str, pinned: bool) -> Record:
    record = registry.set(submission_id, pinned=pinned)
    if pinned and health.is_lost(record):
        health.note_lost(registry, submission_id)
    return record


def note_lost_service(
    registry: Registry, submission_id: str, why: str = health.GONE, *, seen: Record | None = None
) -> bool:
    """False if its status has changed since it was `seen`, as when it has been started again."""
    is_current, seen = False, seen or registry.get(submission_id)

    def change(record: Record) -> Record:
        nonlocal is_current
        is_current = record.status == "deployed" and record.history == seen.history
        return record.moved_to("inactive", by=AUTOMATIC, why=why) if is_current else record

    if seen.pinned:
        health.note_lost(registry, submission_id)
    record = registry.update(submission_id, change)
    if is_current:
        _remove_resources(registry, record, "inactive")
    return is_current


def needs_activation(registry: Registry, submission_id: str) -> bool:
    """False if it is deployed and answers. One that cannot be activated is refused."""
    record = registry.get(submission_id)
    if record.status == "deployed" and record.blend:
        return False
    if record.status == "deployed":
        if not (why := health.why_down(record)):
            return False
        if not note_lost_service(registry, submission_id, why, seen=record):
            return needs_activation(registry, submission_id)
    elif record.status != "inactive":
        remedy = (
            "Wait for its run" if record.status == "pending" else f"Use `greenroom resubmit {submission_id}`"
        )
        raise BadInputError(f"{submission_id} is {record.status}, so it cannot be activated. {remedy}.")
    return True


def activate(registry: Registry, submission_id: str, *, by: str, why: str) -> Record:
    """Start an inactive submission's service again. If another is doing so, that is awaited first."""
    if registry.get(submission_id).blend:
        return registry.update(submission_id, lambda record: record.moved_to("deployed", by=by, why=why))
    if (record := _begin_activation(registry, submission_id)) is None:
        return registry.get(submission_id)

    def deployed(latest: Record) -> Record:
        if latest.history != record.history:
            raise GreenroomError(
                f"{latest.history[-1].by} made it {latest.status} while its service started."
            )
        return latest.moved_to("deployed", by=by, why=why, service_url=url).without_error_of("activate")

    try:
        if by == AUTOMATIC != record.history[-1].by:
            return record  # A person has had the last word.
        with runs.heartbeat(registry, submission_id, "activate"):
            logger.info("Starting the service of %s", submission_id)
            url = start_service(registry, record).service_url
        registry.update(submission_id, deployed)
    except BaseException as error:
        runs.abort(registry, submission_id, "activate", describe(error))
        raise
    finally:
        runs.end(registry, submission_id, "activate")
    return registry.get(submission_id)


def _begin_activation(registry: Registry, submission_id: str) -> Record | None:
    """None if another has started it meanwhile."""
    while True:
        if runs.is_under_way(registry.get(submission_id), "activate"):
            logger.info("Waiting for the service of %s, which is being started", submission_id)
        while runs.is_under_way(registry.get(submission_id), "activate"):
            time.sleep(0.2)
        try:
            return runs.begin(registry, submission_id, "activate", None)
        except BadInputError:
            if (record := registry.get(submission_id)).status == "deployed":
                return None
            if record.status != "inactive":
                raise


def _on_request(
    registry: Registry, submission_id: str, status: Retired, by: str, why: str, force: bool
) -> Record:
    def change(record: Record) -> Record:
        need = _NEEDED[status](registry).get(submission_id)
        if need and not force:
            raise InUseError(submission_id, need)
        return _moved(record, status, by, f"{why} (with --force)" if need else why)

    return _remove_resources(registry, registry.update(submission_id, change), status)


def _moved(record: Record, status: Retired, by: str, why: str) -> Record:
    if record.status == "pending":
        raise BadInputError(
            f"{record.submission_id} is still being deployed. Wait, or cancel its run with Ctrl-C or in Prefect."
        )
    # On one that is inactive already, this ends a start, and keeps it from being started again or torn down.
    overrules = record.status == "inactive" and (
        "activate" in record.runs or health.is_lost(record) or by != AUTOMATIC == record.history[-1].by
    )
    is_moved = overrules or record.status in _SOURCES[status]
    return record.moved_to(status, by=by, why=why) if is_moved else record


def _remove_resources(registry: Registry, record: Record, status: Retired) -> Record:
    if not record.blend:
        open_target(record.settings).remove(record.submission_id)
    if status == "torndown":
        release_artifact(registry, record)
    return record
