"""A model's loss on a text, after the sureness that suits it best.

Preference tuning leaves a model too sure of itself, so its plain loss rises though it ranks words as before.
Here the likeliest tokens' log-probabilities are scaled by one factor, and beyond them probability falls as a
power of the rank. Factor and power are fitted to the text. So no temperature changes the result, any engine
can give what it needs, and it is still a distribution over tokens, whose bits compare across tokenizers.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from greenroom.serving.engine import TOP_LOGPROBS, Prediction
from greenroom.storage.records.results import Interval

# Ranks go up to the largest vocabulary in use.
_RANKS = 2**18


def calibrated_bits(replies: Sequence[Sequence[Prediction]]) -> list[float]:
    """For each reply, from its tokens."""
    tokens = [token for reply in replies for token in reply]
    ranks, logprobs = np.array([t.rank for t in tokens]), np.array([t.top_logprobs for t in tokens])
    gaps = logprobs - logprobs[:, :1]
    gaps /= -gaps.mean() or 1
    own_gap = gaps[np.arange(len(tokens)), ranks.clip(1, TOP_LOGPROBS) - 1]
    depth = np.log(ranks.clip(min=TOP_LOGPROBS) / TOP_LOGPROBS)

    def nats(factor_and_power: np.ndarray) -> np.ndarray:
        factor, power = factor_and_power
        weights = np.exp(factor * gaps)
        total = weights.sum(axis=1) + weights[:, -1] * _weight_of_the_tail(power)
        return np.asarray(np.log(total) - factor * own_gap + power * depth)

    best = optimize.minimize(lambda at: nats(at).mean(), [3, 1.3], bounds=[(0, 100), (0, 10)])
    ends = np.cumsum([len(reply) for reply in replies])
    return [float(own.sum()) / math.log(2) for own in np.split(nats(best.x), ends[:-1])]


def relative_change(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, Interval]:
    """Of the sum of `ours` from that of `theirs`, with a paired 95% interval by the delta method."""
    ratio = sum(ours) / sum(theirs)
    residuals = np.array(ours) - ratio * np.array(theirs)
    error = residuals.std(ddof=1) * math.sqrt(len(ours)) / sum(theirs)
    margin = float(special.stdtrit(len(ours) - 1, 0.975) * error)
    return ratio - 1, (ratio - 1 - margin, ratio - 1 + margin)


def _weight_of_the_tail(power: float) -> float:
    """Of all later ranks, relative to the last of the likeliest. The integral is a little over the sum."""
    first, last = (TOP_LOGPROBS + 0.5) / TOP_LOGPROBS, (_RANKS + 0.5) / TOP_LOGPROBS
    span = math.log(last / first)
    return float(TOP_LOGPROBS * first ** (1 - power) * span * special.exprel((1 - power) * span))
