"""What the measuring stages find. These are stored in the record."""

from typing import Literal

from greenroom.schema import Value

Interval = tuple[float, float]


class Stress(Value):
    requests: int
    failed: int
    latencies: tuple[float, ...]
    percentiles: dict[str, float] | None
    mean: float | None
    errors: tuple[str, ...] = ()


class Level(Value):
    """One level of the load sweep: `batch_size` concurrent clients, or else `rate` requests a second."""

    batch_size: int | None = None
    rate: float | None = None
    throughput: float
    latency_mean: float | None
    latency_p50: float | None
    latency_p90: float | None
    ttft_mean: float | None = None
    ttft_p50: float | None = None
    ttft_p90: float | None = None
    inter_token_mean: float | None = None
    requests: int
    failed: int
    errors: tuple[str, ...] = ()
    # The measuring process was the bottleneck, so the server may be faster than these figures say.
    client_bound: bool = False

    @property
    def load(self) -> str:
        if self.rate is not None:
            return f"{self.rate:g} arrivals/s"
        return "1 client" if self.batch_size == 1 else f"{self.batch_size} clients"


class Sweep(Value):
    """Each list of levels goes from the lightest load to the heaviest."""

    levels: tuple[Level, ...]
    open_loop: tuple[Level, ...] = ()
    throughput_3p7s: float | None
    latency_budget: float | None = None
    throughput_at_budget: float | None = None

    @property
    def all_levels(self) -> tuple[Level, ...]:
        return self.levels + self.open_loop


class JudgedReply(Value):
    context: str
    reply: str
    # Of being friendly.
    probability: float


class Flaws(Value):
    """Shares of the replies that arrived. `cut_off` is None where the server does not say."""

    empty: float
    cut_off: float | None
    repeated: float


class Preference(Value):
    judge: str
    pairs: int
    # A tie counts as half a win.
    win_rate: float
    interval: Interval


class Comparison(Value):
    """A submission against the champion, on the conversations that both answered."""

    champion: str
    pairs: int
    # Requests that the champion failed.
    failed: int = 0
    champion_score: float | None = None
    # Above zero where the submission is the friendlier.
    difference: float | None = None
    interval: Interval | None = None
    errors: tuple[str, ...] = ()
    preference: Preference | None = None


class Score(Value):
    """`samples` counts judged replies. A failed request is neither friendly nor unfriendly."""

    samples: int
    friendly: int
    failed: int
    score: float | None
    standard_error: float | None
    interval: Interval | None
    judge: str
    probe_set: str
    errors: tuple[str, ...] = ()
    # Distinct conversations among the samples.
    conversations: int = 0
    flaws: Flaws | None = None
    # The least friendly first. Those below one half are flagged.
    worst: tuple[JudgedReply, ...] = ()
    comparison: Comparison | None = None

    @property
    def requests(self) -> int:
        return self.samples + self.failed

    def is_comparable_with(self, other: "Score") -> bool:
        return (self.judge, self.probe_set) == (other.judge, other.probe_set)


class GateResult(Value):
    gate: str
    outcome: Literal["pass", "fail", "undecided"]
    reason: str


class Decision(Value):
    verdict: Literal["ship", "reject", "inconclusive"]
    gates: tuple[GateResult, ...]
