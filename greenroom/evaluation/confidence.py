"""A confidence sequence for a mean: 95% intervals that all hold together, however often they are looked at.

It is a betting one (Waudby-Smith and Ramdas, 2024). Against each candidate mean m, a gambler stakes a
fixed share of their wealth on every conversation's value x, and that stake is multiplied by x / m. If m
is the truth the game is fair, so the wealth ever reaches 1/a with probability at most a (Ville's
inequality). A candidate against which it has is ruled out. Gamblers with every share divide the first
coin, so nothing is tuned to a budget or a threshold.

The unit is the conversation, since replies to one conversation are alike. Their first replies make one
game. A second game uses each conversation's mean: as later replies refine the means, its wealth is a
reverse martingale, for which the same inequality holds. The two games share the error.

For a weighted mean of two strata, the wealth of one game is staked on in the other. A mean is ruled out
when every pair of means that would give it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import numpy as np

from greenroom.storage.records.results import Interval

# On each side of the interval, 2.5% in all. Most scores stop before any conversation repeats.
_ERROR_OF_FIRST_REPLIES = 0.0225
_ERROR_OF_MEANS = 0.0025
_HALVINGS = 20
_GRID = np.linspace(0, 1, 501)

# Shares spread evenly over (0, 1), on a grid that is finer near zero, where long runs need it.
_EDGES = np.linspace(0, 1, 101) ** 2
_SHARES = (_EDGES[1:] + _EDGES[:-1])[:, None] / 2
_LOG_WEIGHTS = np.log(np.diff(_EDGES))

# Each conversation's values, from 0 to 1, in the order of their requests.
Groups = Sequence[Sequence[float]]


def confidence_interval(groups: Groups) -> Interval:
    # The first replies alone can be so unusual that they rule out the mean of all.
    mean = fmean(value for group in groups for value in group)
    return _interval(_lowest_mean, [groups], mean)


def stratified_interval(first: Groups, second: Groups, share_of_second: float) -> Interval:
    """For the weighted mean. It holds however the samples are divided between the two."""
    one, other = (fmean(value for group in groups for value in group) for groups in (first, second))
    lowest = partial(_lowest_weighted_mean, share_of_second)
    return _interval(lowest, [first, second], one + share_of_second * (other - one))


def _interval(lowest: Callable[..., float], strata: Sequence[Groups], mean: float) -> Interval:
    games = [([np.array([group[0] for group in groups]) for groups in strata], _ERROR_OF_FIRST_REPLIES)]
    if any(len(group) > 1 for groups in strata for group in groups):
        games.append(([np.array([fmean(group) for group in groups]) for groups in strata], _ERROR_OF_MEANS))
    low = max(lowest(*values, error) for values, error in games)
    high = min(1 - lowest(*(1 - each for each in values), error) for values, error in games)
    return min(low, mean), max(high, mean)


def _lowest_mean(values: np.ndarray, error: float) -> float:
    log_wealth = _gamblers(values)
    ruled_out, possible = 0.0, 1.0
    for _ in range(_HALVINGS):
        candidate = (ruled_out + possible) / 2
        if log_wealth(np.array(candidate)) >= -np.log(error):
            ruled_out = candidate
        else:
            possible = candidate
    return ruled_out


def _lowest_weighted_mean(
    share_of_second: float, first: np.ndarray, second: np.ndarray, error: float
) -> float:
    # Wealth falls as the candidate rises, so a cell of the grid is ruled out if its highest corner is.
    one, other = (_gamblers(values)(_GRID[1:]) for values in (first, second))
    lowest_first = _GRID[np.searchsorted(-one, other + np.log(error), side="right")]
    means = lowest_first + share_of_second * (_GRID[:-1] - lowest_first)
    return float(means[lowest_first < 1].min())


def _gamblers(values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The logarithm of their wealth against each candidate."""
    distinct, counts = np.unique(values, return_counts=True)

    def log_wealth(candidates: np.ndarray) -> np.ndarray:
        each = np.log1p(_SHARES * (distinct / candidates[..., None, None] - 1)) @ counts
        return np.asarray(np.logaddexp.reduce(each + _LOG_WEIGHTS, axis=-1))

    return log_wealth
