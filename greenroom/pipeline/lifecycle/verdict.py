"""Writing a submission's verdict, and acting on it."""

import logging

from greenroom.evaluation.measures.damage import suspects_the_original
from greenroom.evaluation.verdict import decide
from greenroom.formats.profiles import PROFILES
from greenroom.pipeline.lifecycle.protection import InUseError
from greenroom.pipeline.lifecycle.transitions import deactivate
from greenroom.settings import Settings
from greenroom.storage.records.record import Record
from greenroom.storage.registry.registry import Registry
from greenroom.submission.gates import Gates
from greenroom.submission.submission import Submission
from greenroom.system.users import AUTOMATIC

logger = logging.getLogger(__name__)


def gates_of(record: Record) -> Gates:
    return gates_for(record.submission, record.settings)


def gates_for(submission: Submission, settings: Settings) -> Gates:
    gates = submission.gates.over(settings.evaluation.gates)
    profile = PROFILES[submission.profile]
    if not profile.quantizes:
        return gates.model_copy(update={"max_damage_kl": None})
    return gates.over(Gates(max_damage_kl=profile.max_damage_kl))


def is_rejected(record: Record) -> bool:
    """By what has been measured so far, so that the rest need not be."""
    return decide(record, gates_of(record)).verdict == "reject"


def needs_scoring(record: Record) -> bool:
    """Also where what has rejected it is only a symptom, whose cause the loss or health may name."""
    may_be_broken = gates_of(record).health is not False and suspects_the_original(record.damage)
    return not is_rejected(record) or may_be_broken or bool(record.stress and record.stress.empty)


def write_verdict(registry: Registry, submission_id: str) -> Record:
    why = "its verdict is reject"

    def decided(record: Record) -> Record:
        decision = decide(record, gates_of(record))
        has_shipped = record.has_shipped or "ship" in (record.verdict, decision.verdict)
        record = record.changed(decision=decision, has_shipped=has_shipped)
        # Its damage has rejected it before it had a service.
        is_undeployed = record.verdict == "reject" and record.status == "pending"
        return record.moved_to("inactive", by=AUTOMATIC, why=why) if is_undeployed else record

    if registry.update(submission_id, decided).verdict == "reject":
        try:
            deactivate(registry, submission_id, by=AUTOMATIC, why=why)
        except InUseError as error:
            logger.warning("%s is rejected, but its service stays: it %s.", submission_id, error.need)
    # The run ends last, so that the reaper finishes the work of one that is killed before here.
    return registry.update(submission_id, lambda latest: latest.without_run("verdict"))
