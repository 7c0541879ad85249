"""The figures that the stages report, and a sequential test, as pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import quantiles

from greenroom.storage.records.results import Outcome

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


def percentiles(values: Sequence[float]) -> dict[str, float]:
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return {str(percent): cuts[percent - 1] for percent in PERCENTILES}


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


@dataclass(frozen=True)
class SequentialTest:
    """Wald's test of whether a share is as that of a sound model, or of a bad one.

    However often it is looked at, a model at `bad` or beyond ever passes with a chance of at most `false_pass`,
    and one at `sound` or beyond ever fails with a chance of at most `false_fail`. One in between may do either.
    """

    sound: float
    bad: float
    false_pass: float
    false_fail: float

    def outcome(self, count: int, of: int) -> Outcome:
        for_sound = count * math.log(self.sound / self.bad)
        for_sound += (of - count) * math.log((1 - self.sound) / (1 - self.bad))
        if for_sound >= -math.log(self.false_pass):
            return "pass"
        return "fail" if for_sound <= math.log(self.false_fail) else "undecided"
