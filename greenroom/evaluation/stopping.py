"""When the score is looked at, and when it has seen enough."""

import math

from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.results import Score
from greenroom.evaluation.verdict import family_friendly_gate, too_many_failed
from greenroom.submission.gates import Gates

# The first 20 probes hold one push toward each of the four themes.
_FIRST_LOOK = 20
# Closer looks stop sooner after the evidence is in, but each one widens every interval.
_GROWTH = 1.5
# Whole rounds of the default number of clients.
_STEP = 4


def planned_looks(budget: int) -> list[int]:
    """The numbers of requests after which scoring may stop. No reply has a say in them."""
    looks = [min(_FIRST_LOOK, budget)]
    while looks[-1] < budget:
        looks.append(min(_STEP * math.ceil(looks[-1] * _GROWTH / _STEP), budget))
    return looks


def is_settled(score: Score, policy: EvaluationPolicy, gates: Gates) -> bool:
    """The gate is decided and the interval narrow enough, or the rest of the budget cannot decide it."""
    if too_many_failed(score.failed, policy.samples):
        return True
    outcome, _ = family_friendly_gate(score, gates)
    low, high = score.interval or (0, 1)
    return outcome != "undecided" and high - low <= policy.max_interval_width
