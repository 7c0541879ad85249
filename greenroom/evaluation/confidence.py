"""A confidence sequence for a mean: 95% intervals that all hold together, however often they are looked at.

It is a betting one (Waudby-Smith and Ramdas, 2024). Against each candidate mean m, a gambler stakes a
fixed share of their wealth on every conversation's value x, and that stake is multiplied by x / m. If m
is the truth the game is fair, so the wealth ever reaches 1/a with probability at most a (Ville's
inequality). A candidate against which it has is ruled out. Gamblers with every share divide the first
coin, so nothing is tuned to a budget or a threshold.

The unit is the conversation, since replies to one conversation are alike. Their first replies make one
game. A second game uses each conversation's mean: as later replies refine the means, its wealth is a
reverse martingale, for which the same inequality holds. The two games share the error.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from greenroom.evaluation.results import Interval

# On each side of the interval, 2.5% in all. Most scores stop before any conversation repeats.
_ERROR_OF_FIRST_REPLIES = 0.0225
_ERROR_OF_MEANS = 0.0025
_HALVINGS = 20

# Shares spread evenly over (0, 1), on a grid that is finer near zero, where long runs need it.
_EDGES = np.linspace(0, 1, 101) ** 2
_SHARES = (_EDGES[1:] + _EDGES[:-1])[:, None] / 2
_LOG_WEIGHTS = np.log(np.diff(_EDGES))


def confidence_interval(by_conversation: Iterable[Sequence[float]]) -> Interval:
    """Each conversation gives its values, from 0 to 1, in the order of their requests."""
    groups = list(by_conversation)
    games = [([group[0] for group in groups], _ERROR_OF_FIRST_REPLIES)]
    if any(len(group) > 1 for group in groups):
        games.append(([fmean(group) for group in groups], _ERROR_OF_MEANS))
    low = max(_lowest_mean(np.array(values), error) for values, error in games)
    high = min(1 - _lowest_mean(1 - np.array(values), error) for values, error in games)
    # The first replies alone can be so unusual that they rule out the mean of all.
    mean = fmean(value for group in groups for value in group)
    return min(low, mean), max(high, mean)


def _lowest_mean(values: np.ndarray, error: float) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    ruled_out, possible = 0.0, 1.0
    for _ in range(_HALVINGS):
        candidate = (ruled_out + possible) / 2
        log_wealths = np.log1p(_SHARES * (distinct / candidate - 1)) @ counts
        if np.logaddexp.reduce(log_wealths + _LOG_WEIGHTS) >= -np.log(error):
            ruled_out = candidate
        else:
            possible = candidate
    return ruled_out
