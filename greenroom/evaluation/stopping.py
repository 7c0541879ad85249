"""When the score is looked at, and when it has seen enough."""

import math
from collections.abc import Iterator

from greenroom.evaluation.gates import score_gates, too_many_failed
from greenroom.evaluation.results import Score
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates

# Fewer replies cannot clear the default floor, and the judge is still loading.
_FIRST_LOOK = 12
# Looks cost the interval nothing, but the service idles at each while the judge reads.
_GROWTH = 0.08


def looks(policy: EvaluationPolicy, saved: int = 0) -> Iterator[int]:
    """The numbers of requests after which scoring may stop: whole rounds of the clients, up to the budget."""
    count, clients = 0, policy.score_clients
    while count < policy.samples:
        step = max(_FIRST_LOOK - count, _GROWTH * count)
        count = min(count + clients * math.ceil(step / clients), policy.samples)
        if count >= min(saved, policy.samples):
            yield count


def is_settled(score: Score, policy: EvaluationPolicy, gates: Gates) -> bool:
    """The gates are decided and the interval narrow enough, or the rest of the budget cannot decide them."""
    if too_many_failed(score.failed, policy.samples):
        return True
    outcomes = {result.gate: result.outcome for result in score_gates(score, gates)}
    if score.comparison and _is_out_of_reach(score, policy):
        outcomes.pop("champion", None)
    is_decided = "fail" in outcomes.values() or "undecided" not in outcomes.values()
    low, high = score.interval or (0, 1)
    return is_decided and high - low <= policy.max_interval_width


def _is_out_of_reach(score: Score, policy: EvaluationPolicy) -> bool:
    """The champion has failed too often, or has stopped giving replies."""
    assert score.comparison
    unpaired = score.samples - score.comparison.pairs
    return too_many_failed(unpaired, policy.samples)
