"""Choosing the two whose battle will tell most."""

import random
from collections.abc import Mapping
from statistics import median

from greenroom.registry.standing import Standing

# The share of battles that go to whoever is known least, so that everyone gets a rating.
_EXPLORING = 0.15
# The standard error, in Elo points, of a submission that cannot yet be compared with the others.
_UNKNOWN = 150.0
# Draws in which the favourite may win again before the runner-up of a draw is taken.
_REDRAWS = 20


def choose_pair(standings: Mapping[str, Standing | None], rng: random.Random) -> tuple[str, str]:
    """Top-two Thompson sampling: each of the two is the best in one plausible draw of the true ratings.

    So battles go to those who may be the best, and most to those of whom that is least sure.
    """
    beliefs = _beliefs(standings)

    def drawn() -> list[str]:
        return sorted(beliefs, key=lambda name: rng.gauss(*beliefs[name]), reverse=True)

    first = drawn()[0]
    others = [name for name in beliefs if name != first]
    if rng.random() < _EXPLORING:
        second = max(others, key=lambda name: (beliefs[name][1], rng.random()))
    else:
        for _ in range(_REDRAWS):
            if (order := drawn())[0] != first:
                break
        second = next(name for name in order if name != first)
    return (first, second) if rng.random() < 0.5 else (second, first)


def _beliefs(standings: Mapping[str, Standing | None]) -> dict[str, tuple[float, float]]:
    """Each one's rating and its standard error. Those outside the first group count as new, which joins them."""
    group = min((standing.group for standing in standings.values() if standing), default=0)
    known = {name: standing for name, standing in standings.items() if standing and standing.group == group}
    usual = median(standing.rating for standing in known.values()) if known else 0
    beliefs = dict.fromkeys(standings, (usual, _UNKNOWN))
    for name, standing in known.items():
        # A few unlucky battles must not rule one out, so they are weighed against what is usual.
        trust = _UNKNOWN**2 / (_UNKNOWN**2 + standing.spread**2)
        beliefs[name] = (usual + trust * (standing.rating - usual), standing.spread * trust**0.5)
    return beliefs
