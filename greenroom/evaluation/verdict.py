"""The verdict that follows from the gates."""

from collections.abc import Sequence

from greenroom.evaluation.gates import damage_gates, profile_gates, score_gates, stress_gates
from greenroom.evaluation.results import Decision, GateResult, Score, Stress, Sweep
from greenroom.quantization.profiles import Damage, Profile
from greenroom.submission.gates import Gates


def decide(
    *,
    gates: Gates,
    profile: Profile,
    damage: Damage | None,
    stress: Stress | None,
    sweep: Sweep | None,
    score: Score | None,
) -> Decision:
    return decision_of(
        stress_gates(stress, gates)
        + damage_gates(damage, profile, gates)
        + profile_gates(sweep, gates)
        + score_gates(score, gates)
    )


def decision_of(results: Sequence[GateResult]) -> Decision:
    """Any gate that fails rejects; else any that is undecided is inconclusive; else it ships."""
    outcomes = {result.outcome for result in results}
    return Decision(
        verdict="reject" if "fail" in outcomes else "inconclusive" if "undecided" in outcomes else "ship",
        gates=tuple(results),
    )
