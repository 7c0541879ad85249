"""The figures that the stages report, as pure functions."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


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
