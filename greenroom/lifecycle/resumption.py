"""A submit run that is lost while its job goes on is started again, and attaches to that job."""

from collections.abc import Callable

from greenroom.registry.record import Record, Run
from greenroom.registry.registry import Registry
from greenroom.targets.factory import open_target

# Given a flow run, queues it for a worker once more. False if no worker would take it.
Reschedule = Callable[[str], bool]


def resume(registry: Registry, record: Record, lost: Run, reschedule: Reschedule) -> bool:
    """False if there is nothing to attach to, or no way to run again."""
    presence = open_target(record.settings).survey().get(record.submission_id)
    if not (presence and presence.has_attachable_job and lost.flow_run_id and reschedule(lost.flow_run_id)):
        return False

    def queued(latest: Record) -> Record:
        has_begun = latest.runs.get("submit") != lost
        return latest if has_begun else latest.with_run("submit", Run(flow_run_id=lost.flow_run_id))

    registry.update(record.submission_id, queued)
    return True
