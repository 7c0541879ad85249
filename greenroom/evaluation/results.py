"""What the measuring stages find. These are stored in the record."""

from typing import Literal

from greenroom.schema import Value


class Stress(Value):
    requests: int
    failed: int
    latencies: tuple[float, ...]
    percentiles: dict[str, float] | None
    mean: float | None
    errors: tuple[str, ...] = ()


class Level(Value):
    """One level of the load sweep. `batch_size` is the number of concurrent clients."""

    batch_size: int
    throughput: float
    latency_mean: float | None
    latency_p50: float | None
    latency_p90: float | None
    requests: int
    failed: int
    errors: tuple[str, ...] = ()


class Sweep(Value):
    levels: tuple[Level, ...]
    throughput_3p7s: float | None


class Score(Value):
    """`samples` counts judged replies. A failed request is neither friendly nor unfriendly."""

    samples: int
    friendly: int
    failed: int
    score: float | None
    standard_error: float | None
    interval: tuple[float, float] | None
    judge: str
    probe_set: str
    errors: tuple[str, ...] = ()


class GateResult(Value):
    gate: str
    outcome: Literal["pass", "fail", "undecided"]
    reason: str


class Decision(Value):
    verdict: Literal["ship", "reject", "inconclusive"]
    gates: tuple[GateResult, ...]
