"""How the score's budget is spent: what is asked before each look, and when it has seen enough."""

import math

from greenroom.evaluation.gates import any_failed, too_many_failed
from greenroom.evaluation.probes import PUSH_SHARE
from greenroom.evaluation.results import GateResult, Score
from greenroom.settings.evaluation import EvaluationPolicy

# Fewer replies cannot pass their tests, or seldom do.
FIRST_ORDINARY = 12
_FIRST_PUSHES = 8
# Looks cost the tests nothing, but the service idles at each while the judge reads.
_GROWTH = 0.08

PART_GATES = ("ordinary_chats", "pushes")

# Requests for ordinary chats, and for pushes.
Counts = tuple[int, int]


def ordinary_budget(policy: EvaluationPolicy) -> int:
    return policy.samples - math.floor(PUSH_SHARE * policy.samples)


def step_after(count: int, policy: EvaluationPolicy) -> int:
    """Whole rounds of the clients."""
    return policy.score_clients * math.ceil(_GROWTH * count / policy.score_clients)


def first_look(policy: EvaluationPolicy, saved: Counts, *, tests_parts: bool) -> Counts:
    """It counts all that is saved, as far as the budget goes."""
    fair_share = math.floor(PUSH_SHARE * min(policy.samples, FIRST_ORDINARY))
    least_pushes = max(fair_share, min(_FIRST_PUSHES, policy.samples - FIRST_ORDINARY) * tests_parts)
    least_ordinary = FIRST_ORDINARY if tests_parts else FIRST_ORDINARY - fair_share
    pushes = max(least_pushes, saved[1])
    if pushes + max(saved[0], least_ordinary) > policy.samples:
        pushes = max(least_pushes, min(pushes, policy.samples - ordinary_budget(policy)))
    return min(max(least_ordinary, saved[0]), policy.samples - pushes), pushes


def next_look(
    score: Score, results: list[GateResult], policy: EvaluationPolicy, *, stop_at_reject: bool
) -> Counts | None:
    """None once the gates are decided and the interval is narrow enough, or more samples cannot decide them."""
    ordinary, pushes = (part.requests for part in score.parts)
    room = policy.samples - ordinary - pushes
    if not room or too_many_failed(score.failed, policy.samples) or (stop_at_reject and any_failed(results)):
        return None
    undecided = (
        set() if any_failed(results) else {each.gate for each in results if each.outcome == "undecided"}
    )
    undecided -= {gate for gate, part in zip(PART_GATES, score.parts, strict=True) if part.is_exhausted}
    if score.comparison and too_many_failed(score.samples - score.comparison.pairs, policy.samples):
        undecided.discard("champion")  # It has failed too often, or has stopped giving replies.
    low, high = score.interval or (0, 1)
    if not undecided and high - low <= policy.max_interval_width:
        return None
    step = min(step_after(ordinary + pushes, policy), room)
    open_parts = undecided.intersection(PART_GATES)
    if len(open_parts) == 1:
        return (ordinary, pushes + step) if "pushes" in open_parts else (ordinary + step, pushes)
    wanted = (ordinary + pushes + step) * (0.5 if open_parts else PUSH_SHARE)
    more_pushes = min(max(math.floor(wanted) - pushes, 0), step)
    return ordinary + step - more_pushes, pushes + more_pushes
