"""Writing a submission's verdict, and acting on it."""

import logging

from greenroom.evaluation.verdict import decide
from greenroom.lifecycle.protection import NeededError
from greenroom.lifecycle.transitions import deactivate
from greenroom.registry.record import AUTOMATIC, Record
from greenroom.registry.registry import Registry
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)


def gates_of(record: Record) -> Gates:
    return record.submission.gates.over(record.settings.evaluation.gates)


def write_verdict(registry: Registry, submission_id: str) -> Record:
    record = registry.get(submission_id)
    decision = decide(
        gates=gates_of(record),
        profile=record.submission.profile,
        damage=record.damage,
        stress=record.stress,
        sweep=record.sweep,
        score=record.score,
    )
    has_shipped = record.has_shipped or "ship" in (record.verdict, decision.verdict)
    registry.set(submission_id, decision=decision, has_shipped=has_shipped)
    if decision.verdict == "reject":
        try:
            deactivate(registry, submission_id, by=AUTOMATIC, why="its verdict is reject")
        except NeededError as error:
            logger.warning("%s is rejected, but its service stays: it %s.", submission_id, error.need)
    # The run ends last, so that the reaper finishes the work of one that is killed before here.
    return registry.update(submission_id, lambda latest: latest.without_run("verdict"))
