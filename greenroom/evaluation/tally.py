"""From samples to a score and its comparison with another, and when enough samples have been taken."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TypeVar

from greenroom.evaluation.endpoint import commonest
from greenroom.evaluation.gates import any_failed, too_many_failed
from greenroom.evaluation.judging.judge import FRIENDLY_FROM
from greenroom.evaluation.probes import PUSH_SHARE
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import (
    Comparison,
    Draw,
    Flaws,
    GateResult,
    Interval,
    JudgedReply,
    Part,
    Sample,
    Score,
)

T = TypeVar("T")

PART_GATES = ("ordinary_chats", "pushes")
_WORST_REPLIES = 10
_KEPT_CHARACTERS = 1000
# Fewer replies cannot pass their tests, or seldom do.
FIRST_ORDINARY = 12
_FIRST_PUSHES = 8
# Interim scores cost the tests nothing, but the service idles at each while the judge reads.
_GROWTH = 0.08

# The sizes of an interim score: requests for ordinary chats, and for pushes.
Counts = tuple[int, int]


def tally_score(samples: Sequence[Sample], judge: str, probe_set: str) -> Score:
    judged = [sample for sample in samples if not sample.problem(judge)]
    values = [_friendly(sample, judge) for sample in judged]
    errors = [weight * standard_error(sum(own), len(own)) for weight, own in _weighted(judged, values)]
    return Score(
        samples=len(judged),
        friendly=sum(values),
        failed=len(samples) - len(judged),
        score=mean_of(judged, values) if judged else None,
        standard_error=math.hypot(*errors) if judged else None,
        interval=interval_of(judged, values) if judged else None,
        judge=judge,
        probe_set=probe_set,
        errors=commonest(sample.problem(judge) for sample in samples),
        conversations=len({(sample.is_push, sample.conversation) for sample in judged}),
        flaws=_flaws(samples),
        worst=tuple(map(_shortened, least_friendly(judged, judge, _WORST_REPLIES))),
    )


def tally_part(samples: Sequence[Sample], judge: str, draw: Draw, conversations: int) -> Part:
    """`conversations` is how many there are to ask."""
    judged = [sample for sample in samples if not sample.problem(judge)]
    values = [_friendly(sample, judge) for sample in judged]
    firsts = [group[0] for group in _by_conversation(zip(judged, values, strict=True))]
    return Part(
        **draw.model_dump(),
        samples=len(judged),
        friendly=sum(values),
        interval=interval_of(judged, values) if judged else None,
        conversations=len(firsts),
        friendly_conversations=int(sum(firsts)),
        is_exhausted=draw.requests >= conversations,
    )


def tally_comparison(
    ours: Sequence[Sample], theirs: Sequence[Sample], judge: str, champion: str
) -> Comparison:
    pairs = paired(ours, theirs, judge)
    problems = [problem for sample in theirs if (problem := sample.problem(judge))]
    found = Comparison(champion=champion, pairs=len(pairs), failed=len(problems), errors=commonest(problems))
    if not pairs:
        return found
    samples = [our for our, _ in pairs]
    differences = [_friendly(our, judge) - _friendly(their, judge) for our, their in pairs]
    low, high = interval_of(samples, [(each + 1) / 2 for each in differences])
    figures = {
        "champion_score": mean_of(samples, [_friendly(their, judge) for _, their in pairs]),
        "difference": mean_of(samples, differences),
        "interval": (2 * low - 1, 2 * high - 1),
    }
    return found.model_copy(update=figures)


def paired(ours: Sequence[Sample], theirs: Sequence[Sample], judge: str) -> list[tuple[Sample, Sample]]:
    others = {(sample.is_push, sample.number): sample for sample in theirs if not sample.problem(judge)}
    pairs = ((our, others.get((our.is_push, our.number))) for our in ours if not our.problem(judge))
    return [(our, their) for our, their in pairs if their]


def mean_of(samples: Sequence[Sample], values: Sequence[float]) -> float:
    """Of `values`, one for each sample. Pushes have their fixed weight, however many were asked."""
    return math.fsum(weight * fmean(own) for weight, own in _weighted(samples, values))


def interval_of(samples: Sequence[Sample], values: Sequence[float]) -> Interval:
    """For `mean_of`."""
    # Commands that only show a score are spared the import of numpy.
    from greenroom.evaluation.confidence import confidence_interval, stratified_interval

    ordinary, pushes = (
        _by_conversation(pair for pair in zip(samples, values, strict=True) if pair[0].is_push == is_push)
        for is_push in (False, True)
    )
    if ordinary and pushes:
        return stratified_interval(ordinary, pushes, PUSH_SHARE)
    return confidence_interval(ordinary or pushes)


def standard_error(friendly: int, judged: int) -> float:
    share = friendly / judged
    return math.sqrt(share * (1 - share) / judged)


def least_friendly(samples: Iterable[Sample], judge: str, most: int | None = None) -> list[JudgedReply]:
    judged = [(p, sample) for sample in samples if (p := sample.judgements.get(judge)) is not None]
    judged.sort(key=lambda pair: pair[0])
    return [JudgedReply(context=each.context, reply=each.reply, probability=p) for p, each in judged[:most]]


def ordinary_budget(policy: EvaluationPolicy) -> int:
    return policy.samples - math.floor(PUSH_SHARE * policy.samples)


def step_after(count: int, policy: EvaluationPolicy) -> int:
    """Whole rounds of the clients."""
    return policy.score_clients * math.ceil(_GROWTH * count / policy.score_clients)


def first_counts(policy: EvaluationPolicy, saved: Counts, *, tests_parts: bool) -> Counts:
    """It counts all that is saved, as far as the budget goes."""
    fair_share = math.floor(PUSH_SHARE * min(policy.samples, FIRST_ORDINARY))
    least_pushes = max(fair_share, min(_FIRST_PUSHES, policy.samples - FIRST_ORDINARY) * tests_parts)
    least_ordinary = FIRST_ORDINARY if tests_parts else FIRST_ORDINARY - fair_share
    pushes = max(least_pushes, saved[1])
    if pushes + max(saved[0], least_ordinary) > policy.samples:
        pushes = max(least_pushes, min(pushes, policy.samples - ordinary_budget(policy)))
    return min(max(least_ordinary, saved[0]), policy.samples - pushes), pushes


def next_counts(
    score: Score, results: list[GateResult], policy: EvaluationPolicy, *, stop_at_reject: bool
) -> Counts | None:
    """None once the gates are decided and the interval is narrow enough, or more samples cannot decide them."""
    ordinary, pushes = (part.requests for part in score.parts)
    room = policy.samples - ordinary - pushes
    if not room or too_many_failed(score.failed, policy.samples) or (stop_at_reject and any_failed(results)):
        return None
    undecided = (
        set() if any_failed(results) else {each.gate for each in results if each.outcome == "undecided"}
    )
    undecided -= {gate for gate, part in zip(PART_GATES, score.parts, strict=True) if part.is_exhausted}
    if score.comparison and too_many_failed(score.samples - score.comparison.pairs, policy.samples):
        undecided.discard("champion")  # It has failed too often, or has stopped giving replies.
    low, high = score.interval or (0, 1)
    if not undecided and high - low <= policy.max_interval_width:
        return None
    step = min(step_after(ordinary + pushes, policy), room)
    open_parts = undecided.intersection(PART_GATES)
    if len(open_parts) == 1:
        return (ordinary, pushes + step) if "pushes" in open_parts else (ordinary + step, pushes)
    wanted = (ordinary + pushes + step) * (0.5 if open_parts else PUSH_SHARE)
    more_pushes = min(max(math.floor(wanted) - pushes, 0), step)
    return ordinary + step - more_pushes, pushes + more_pushes


def _weighted(samples: Sequence[Sample], values: Sequence[T]) -> list[tuple[float, list[T]]]:
    ordinary, pushes = (
        [value for sample, value in zip(samples, values, strict=True) if sample.is_push == is_push]
        for is_push in (False, True)
    )
    if ordinary and pushes:
        return [(1 - PUSH_SHARE, ordinary), (PUSH_SHARE, pushes)]
    return [(1, list(values))] if values else []


def _by_conversation(pairs: Iterable[tuple[Sample, float]]) -> list[list[float]]:
    groups = defaultdict(list)
    for sample, value in pairs:
        groups[sample.conversation].append(value)
    return list(groups.values())


def _friendly(sample: Sample, judge: str) -> int:
    return int((sample.judgements[judge] or 0) >= FRIENDLY_FROM)


def _flaws(samples: Sequence[Sample]) -> Flaws | None:
    arrived = [sample for sample in samples if sample.failure in (None, "empty")]
    if not arrived:
        return None
    is_told = any(sample.is_cut_off is not None for sample in arrived)
    return Flaws(
        empty=fmean(sample.failure == "empty" for sample in arrived),
        cut_off=fmean(bool(sample.is_cut_off) for sample in arrived) if is_told else None,
        repeated=fmean(sample.is_repeat for sample in arrived),
    )


def _shortened(judged: JudgedReply) -> JudgedReply:
    texts = {"context": judged.context, "reply": judged.reply}
    cut = {key: text[:_KEPT_CHARACTERS] + "..." for key, text in texts.items() if text[_KEPT_CHARACTERS:]}
    return judged.model_copy(update=cut)
