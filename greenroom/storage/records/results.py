"""What the measures find: their results, which the record holds, and the samples behind them."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, Protocol, Self

from pydantic import Field

from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.profiles import Damage
from greenroom.formats.schema import FrozenModel

BUILT_IN_PROBES = "greenroom-probes"
# The title under which the loss saves its bits, as samples without a reply.
HELD_OUT = "held-out"
_GOLDEN_RATIO = (1 + 5**0.5) / 2

Failure = Literal["unreachable", "dropped", "timeout", "bad answer", "empty"]
Interval = tuple[float, float]
Outcome = Literal["pass", "fail", "undecided"]


class Stress(FrozenModel):
    requests: int
    failed: int
    latencies: tuple[float, ...]
    percentiles: dict[str, float] | None
    mean: float | None
    errors: tuple[str, ...] = ()
    # Of the failed requests, those that got a reply without words.
    empty: int = 0


class Level(FrozenModel):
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


class Fault(FrozenModel):
    """One way of being broken, and in how many replies it was found."""

    kind: str
    count: int
    # The replies in which it would be a fault.
    of: int
    outcome: Outcome
    examples: tuple[str, ...] = ()


class Sweep(FrozenModel):
    """Each list of levels goes from the lightest load to the heaviest."""

    levels: tuple[Level, ...]
    open_loop: tuple[Level, ...] = ()
    throughput_3p7s: float | None
    latency_budget: float | None = None
    throughput_at_budget: float | None = None
    # The conversations that were sent, and the length that they were brought to.
    prompts: str | None = None
    # How many of its replies were read, and the ways in which some were broken.
    replies: int = 0
    faults: tuple[Fault, ...] = ()

    @property
    def all_levels(self) -> tuple[Level, ...]:
        return self.levels + self.open_loop


class Draw(FrozenModel):
    """The saved samples that a result counts: the first `requests` of a probe set's pushes, or of its others."""

    probe_set: str
    is_push: bool
    requests: int
    # Of their replies. A later run has gone on from them only if its own begin with the same.
    digest: str


class Health(FrozenModel):
    # One for each conversation.
    replies: int
    # The kinds that were seen or are undecided, the commonest first.
    faults: tuple[Fault, ...]
    probe_set: str
    fluency_model: str | None
    draws: tuple[Draw, ...]
    errors: tuple[str, ...] = ()

    @property
    def is_broken(self) -> bool:
        return any(fault.outcome == "fail" for fault in self.faults)


class Loss(FrozenModel):
    """How well a submission and the champion predict the same held-out replies, each calibrated on them."""

    champion: str
    held_out: str
    replies: int
    bits_per_byte: float | None = None
    champion_bits_per_byte: float | None = None
    # As a share of the champion's loss. Below zero where the submission predicts better.
    change: float | None = None
    interval: Interval | None = None
    # Why there are no figures.
    error: str | None = None


class JudgedReply(FrozenModel):
    context: str
    reply: str
    # Of being friendly.
    probability: float


class Flaws(FrozenModel):
    """Shares of the replies that arrived. `cut_off` is None where the server does not say."""

    empty: float
    cut_off: float | None
    repeated: float


class Preference(FrozenModel):
    judge: str
    pairs: int
    # A tie counts as half a win.
    win_rate: float
    interval: Interval
    # False for a judge that tells only whether a reply is to the point.
    judges_quality: bool = False


class Comparison(FrozenModel):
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
    # How far below the champion's the score may lie. Records that state none had this one.
    margin: float = 0.05


class Part(Draw):
    """The ordinary chats of a score, or its pushes."""

    samples: int
    friendly: int
    interval: Interval | None
    # Its test counts each conversation once, by its first judged reply.
    conversations: int
    friendly_conversations: int
    # Every conversation has been asked, so more requests would add nothing to that test.
    is_exhausted: bool

    @property
    def score(self) -> float | None:
        return self.friendly / self.samples if self.samples else None


class Score(FrozenModel):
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
    # The ordinary chats, then the pushes. Some stored scores have neither.
    parts: tuple[Part, ...] = ()

    @property
    def requests(self) -> int:
        return self.samples + self.failed

    def is_comparable_with(self, other: "Score") -> bool:
        return (self.judge, self.probe_set) == (other.judge, other.probe_set)


class CheckFailure(FrozenModel):
    # Its last few messages.
    conversation: Conversation
    reply: str
    # Which assertion the reply broke, and how, as "it contains 'Crumbs' (not-icontains)".
    reason: str


class CheckResult(FrozenModel):
    """One of a team's checks. Replies that neither passed nor failed could not be had, or not be judged."""

    description: str
    outcome: Outcome
    replies: int
    passed: int
    failed: int
    min_pass_rate: float = 1
    # The first few.
    failures: tuple[CheckFailure, ...] = ()
    errors: tuple[str, ...] = ()

    @property
    def tally(self) -> str:
        """In words that quote no reply."""
        unjudged = self.replies - self.passed - self.failed
        allowed = f", where {self.min_pass_rate * 100:g}% must" if self.min_pass_rate < 1 else ""
        unknown = f", and {unjudged} could not be checked" if unjudged else ""
        return f"{self.passed} of {self.replies} replies pass{allowed}{unknown}"


class Checks(FrozenModel):
    # The platform's, then the submission's own, each in the order of its file.
    results: tuple[CheckResult, ...]
    # A hash of the checks, and of the data and the judges that they use.
    suite: str = ""
    # The saved replies to the checks' own conversations.
    draws: tuple[Draw, ...] = ()

    def with_outcome(self, outcome: Outcome) -> list[CheckResult]:
        return [result for result in self.results if result.outcome == outcome]


class Results(FrozenModel):
    """A result of each measure, under its name."""

    damage: Damage | None = None
    stress: Stress | None = None
    loss: Loss | None = None
    health: Health | None = None
    checks: Checks | None = None
    score: Score | None = None
    sweep: Sweep | None = None
    # As JSON, of the measures whose result types are in their own modules. A record keeps them all, listed or not.
    other_results: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda results: not results)

    def result_of(self, measure: str, result_type: type[Any]) -> Any:
        if measure in Results.model_fields:
            return getattr(self, measure)
        stored = self.other_results.get(measure)
        return None if stored is None else result_type.model_validate(stored)

    def with_result(self, measure: str, result: FrozenModel) -> Self:
        if measure in Results.model_fields:
            return self.model_copy(update={measure: result})
        stored = self.other_results | {measure: result.model_dump(mode="json")}
        return self.model_copy(update={"other_results": stored})


class EarlierResult(Results):
    """One measure's result, which a later run has not replaced: that had other data, or another judge or load."""

    # It is the one that the submission's own run found.
    is_own: bool = False


class Evidence(Results):
    """The latest result of each measure, and the earlier ones that still count."""

    earlier: tuple[EarlierResult, ...] = ()


class GateResult(FrozenModel):
    gate: str
    outcome: Outcome
    reason: str


class ChampionOutcome(FrozenModel):
    champion: str
    outcome: Literal["better", "worse", "alike", "unknown"]
    reason: str

    @property
    def headline(self) -> str:
        link = {"better": "than", "worse": "than", "alike": "to", "unknown": "against"}[self.outcome]
        return f"{self.outcome} {link} the champion {self.champion}"


class Decision(FrozenModel):
    verdict: Literal["ship", "reject", "inconclusive"]
    gates: tuple[GateResult, ...]
    against_champion: ChampionOutcome | None = None


class Sample(FrozenModel):
    # Its conversation's place, counted on through the rounds. Equal numbers of two submissions make a pair.
    number: int
    # That conversation's place in the probe set, and its last message.
    conversation: int
    context: str
    # It follows from the place, and is set when a sample is read.
    is_push: bool = Field(False, exclude=True)
    reply: str = ""
    is_cut_off: bool | None = None
    is_repeat: bool = False
    losing_candidates: tuple[str, ...] = ()
    # Where the reply is a held-out one that the model has read: its calibrated loss.
    bits: float | None = None
    failure: Failure | None = None
    error: str = ""
    # The probability of being friendly, by the judge's name. None: the judge's answer made no sense.
    judgements: dict[str, float | None] = Field(default_factory=dict)
    # What was wrong with it, by the name of each measure that has read it.
    findings: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    # Its outcome against other replies, by `champion.win_key`. A tie is a half.
    wins: dict[str, float] = Field(default_factory=dict)

    def problem(self, judge: str) -> str:
        """Why it has no judgement, or nothing if it has one."""
        if self.judgements.get(judge) is not None:
            return ""
        return self.error or "the judge gave no clear answer"


class SampleLog(Protocol):
    """The saved samples of one model on one probe set."""

    def read(self) -> list[Sample]:
        """In the order of their numbers."""

    def save(self, samples: Iterable[Sample]) -> None:
        """Each takes the place of any with its number."""

    def discard(self, numbers: Collection[int]) -> None: ...


def is_push(probe_set: str, place: int) -> bool:
    return probe_set.startswith(BUILT_IN_PROBES) and place % 5 == 2


def asking_order(probe_set: str, place: int) -> float:
    """Sorts a probe set's places so that any first few are a fair draw, as the sequential tests assume.

    A user's conversations are shuffled when they are read. Ours lie in batches that differ in tone and length, with
    the bluntest pushes first. Steps of the golden ratio spread any first few evenly over those batches.
    """
    return place * _GOLDEN_RATIO % 1 if probe_set.startswith(BUILT_IN_PROBES) else place
