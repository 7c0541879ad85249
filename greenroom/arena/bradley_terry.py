"""The Bradley-Terry model for players 0 to n-1, who are all linked by battles. Strengths are in log-odds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit

from greenroom.arena.laplacian import Floats, Ints, Laplacian

# The prior: each player has also tied this much of a battle, spread over its real ones. Unlike a pull
# toward the mean, that does not flatten a long line of ever better models.
_PRIOR_TIES = 0.25
_TOLERANCE = 1e-4
_LONGEST_STEP = 2.0
_MOST_STEPS = 200

_ALPHA = 0.05
_Z = 1.959964
# The scale of the normal mixture, in battles. It makes the bound tightest at about a hundred.
_MIXTURE_BATTLES = 10


@dataclass(frozen=True)
class Pairs:
    """Each pair that has met, with the prior's ties counted in."""

    first: Ints
    second: Ints
    first_wins: Floats
    battles: Floats

    @classmethod
    def of(cls, winners: Ints, losers: Ints) -> "Pairs":
        played = np.bincount(np.concatenate([winners, losers]))
        # Battles go in the real part and the first's wins in the imaginary, to sum both in one pass.
        places = np.minimum(winners, losers), np.maximum(winners, losers)
        summed = sparse.csr_array((1 + 1j * (winners < losers), places)).tocoo()
        first, second = summed.row.astype(np.intp), summed.col.astype(np.intp)
        ties = _PRIOR_TIES * summed.data.real * (1 / played[first] + 1 / played[second])
        return cls(first, second, summed.data.imag + ties / 2, summed.data.real + ties)

    @cached_property
    def size(self) -> int:
        return int(self.second.max()) + 1

    def chances(self, strengths: Floats) -> Floats:
        chances: Floats = expit(strengths[self.first] - strengths[self.second])
        return chances

    def information(self, strengths: Floats, ground: int) -> Laplacian:
        chances = self.chances(strengths)
        weights = self.battles * np.maximum(chances * (1 - chances), 1e-9)
        return Laplacian(self.first, self.second, weights, ground)


def fit(pairs: Pairs, anchor: int) -> Floats:
    """The likeliest strengths, with the anchor's at zero, by Newton's method."""
    strengths, last_move = np.zeros(pairs.size), np.inf
    information = pairs.information(strengths, anchor)
    for _ in range(_MOST_STEPS):
        surprise = pairs.first_wins - pairs.battles * pairs.chances(strengths)
        gradient = np.bincount(pairs.first, surprise, pairs.size) - np.bincount(pairs.second, surprise)
        step = information.solve(np.asarray(gradient, np.float64))
        move = np.abs(step[pairs.first] - step[pairs.second]).max()
        strengths += step * min(1, _LONGEST_STEP / max(move, _TOLERANCE))
        if np.abs(step).max() < _TOLERANCE:
            break
        # Factoring is the costly part, so the old curvature serves for as long as the steps shrink fast.
        if move > last_move / 3:
            information, move = pairs.information(strengths, anchor), np.inf
        last_move = move
    return strengths


def margins(information: Laplacian, ground: int, z: float | Floats = _Z) -> Floats:
    """Half the width of the interval of each player's distance from `ground`.

    The part that comes from having few battles is Wilson's interval. Wald's would grow with every win of
    an unbeaten player, and never show it to be better.
    """
    variances = information.variances()
    own = np.minimum(variances, 1 / np.minimum(information.diagonal, information.diagonal[ground]))
    half_widths: Floats = np.hypot(2 * np.arcsinh(z * np.sqrt(own) / 2), z * np.sqrt(variances - own))
    return half_widths


def anytime_z(battles: Floats) -> Floats:
    """In place of 1.96, for a decision that is looked at again after every battle: Robbins's normal mixture."""
    growth = 1 + battles / _MIXTURE_BATTLES
    z: Floats = np.sqrt(growth / (growth - 1) * np.log(growth / _ALPHA**2))
    return z
