"""Writing a submission's verdict, and acting on it."""

from greenroom.evaluation.verdict import decide
from greenroom.lifecycle.transitions import deactivate
from greenroom.registry.record import AUTOMATIC, Record
from greenroom.registry.registry import Registry


def write_verdict(registry: Registry, submission_id: str) -> Record:
    record = registry.get(submission_id)
    decision = decide(
        gates=record.submission.gates.over(record.settings.evaluation.gates),
        profile=record.submission.profile,
        damage=record.damage,
        stress=record.stress,
        sweep=record.sweep,
        score=record.score,
    )
    if decision.verdict == "reject":
        deactivate(registry, submission_id, by=AUTOMATIC, why="its verdict is reject")
    return registry.update(
        submission_id, lambda latest: latest.changed(decision=decision).without_run("verdict")
    )
