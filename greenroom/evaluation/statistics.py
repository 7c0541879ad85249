"""The figures that the stages report, as pure functions."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
_TAIL = 0.025  # On each side of a 95% interval.


class Tally(NamedTuple):
    """The judged replies to one conversation."""

    friendly: int
    judged: int


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return dict(zip(map(str, PERCENTILES), np.percentile(values, PERCENTILES).tolist(), strict=True))


def throughput_at(latency: float, mean_latency_by_clients: dict[int, float]) -> float | None:
    """Requests a second at the load where the mean latency first reaches `latency`; None if it never does."""
    for (fewer, before), (more, after) in pairwise(sorted(mean_latency_by_clients.items())):
        if min(before, after) <= latency <= max(before, after):
            way = (latency - before) / (after - before) if after != before else 0
            return round((fewer + way * (more - fewer)) / latency, 2)
    return None


def standard_error(friendly: int, judged: int) -> float:
    share = friendly / judged
    return math.sqrt(share * (1 - share) / judged)


def share_interval(tallies: Iterable[Tally], looks: int = 1) -> tuple[float, float]:
    """The Clopper-Pearson interval of the friendly share, on the effective number of samples.

    The 5% of error is split among `looks` intervals. So all of them hold together at 95%, and with
    them the one at which sampling stops, whatever the reason.
    """
    tallies = list(tallies)
    friendly, judged = map(sum, zip(*tallies, strict=True))
    effect = _design_effect(tallies)
    good, bad = friendly / effect, (judged - friendly) / effect
    low = betaincinv(good, bad + 1, _TAIL / looks) if good else 0
    high = betaincinv(good + 1, bad, 1 - _TAIL / looks) if bad else 1
    return float(low), float(high)


def _design_effect(tallies: list[Tally]) -> float:
    """How many replies are worth one independent sample, given that those to one conversation are alike."""
    size = sum(tally.judged for tally in tallies) / len(tallies)
    if size == 1:
        return 1
    # Conversations that all went the same way do not show that all would. Imagining one of each
    # extreme keeps the interval wide where the data cannot tell.
    friendly, judged = np.array([*tallies, (size, size), (0, size)]).T
    share = friendly.sum() / judged.sum()
    between_conversations = np.square(friendly - share * judged).sum()
    if_independent = judged.sum() * share * (1 - share)
    return max(1.0, float(between_conversations / if_independent))
