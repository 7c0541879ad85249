"""Deactivate, activate and tear down. Each looks at what is there, and does what is missing.

The status changes before anything is removed: if we are killed between the two, the reaper finishes.
"""

import logging

from greenroom.errors import BadInputError, describe
from greenroom.lifecycle import runs
from greenroom.lifecycle.artifacts import release_artifact
from greenroom.lifecycle.protection import needed_live, needed_stored
from greenroom.lifecycle.service import start_service
from greenroom.registry.record import AUTOMATIC, Record, Status
from greenroom.registry.registry import Registry
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)


def deactivate(registry: Registry, submission_id: str, *, by: str, why: str, force: bool = False) -> Record:
    """Stop the service and keep the artifact."""
    why = _overriding(needed_live(registry), submission_id, why, force)
    return _retire(registry, submission_id, "inactive", ("deployed",), by, why)


def teardown(registry: Registry, submission_id: str, *, by: str, why: str, force: bool = False) -> Record:
    """Stop the service and delete the artifact, unless another submission shares it."""
    why = _overriding(needed_stored(registry), submission_id, why, force)
    record = _retire(registry, submission_id, "torndown", ("deployed", "inactive", "failed"), by, why)
    release_artifact(registry, record)
    return record


def note_lost_service(registry: Registry, submission_id: str) -> Record:
    why = "its service was no longer running"
    return _retire(registry, submission_id, "inactive", ("deployed",), AUTOMATIC, why)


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


def _overriding(needed: dict[str, str], submission_id: str, why: str, force: bool) -> str:
    """The reason for the history. One that is needed is refused without `force`."""
    if submission_id not in needed:
        return why
    if not force:
        raise BadInputError(
            f"{submission_id} {needed[submission_id]}. Use --force to remove it all the same."
        )
    return f"{why} (with --force)"


def _retire(
    registry: Registry, submission_id: str, status: Status, sources: tuple[Status, ...], by: str, why: str
) -> Record:
    def change(record: Record) -> Record:
        if record.status == "pending" or "activate" in record.runs:
            raise BadInputError(
                f"{submission_id} is still being deployed. Wait, or cancel its run with Ctrl-C or in Prefect."
            )
        return record.moved_to(status, by=by, why=why) if record.status in sources else record

    record = registry.update(submission_id, change)
    if not record.blend:
        open_target(record.settings).remove(submission_id)
    return record
