"""From samples to figures: a score, and its comparison with another on the same conversations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from greenroom.evaluation.confidence import confidence_interval
from greenroom.evaluation.exchange import commonest
from greenroom.evaluation.judging.judge import FRIENDLY_FROM
from greenroom.evaluation.results import Comparison, Flaws, Interval, JudgedReply, Score
from greenroom.evaluation.samples import Sample
from greenroom.evaluation.statistics import standard_error

_WORST_REPLIES = 10
_KEPT_CHARACTERS = 1000


def tally_score(samples: Sequence[Sample], judge: str, probe_set: str) -> Score:
    judged = [sample for sample in samples if not sample.problem(judge)]
    values = [_friendly(sample, judge) for sample in judged]
    return Score(
        samples=len(judged),
        friendly=sum(values),
        failed=len(samples) - len(judged),
        score=fmean(values) if judged else None,
        standard_error=standard_error(sum(values), len(judged)) if judged else None,
        interval=interval_of(judged, values) if judged else None,
        judge=judge,
        probe_set=probe_set,
        errors=commonest(sample.problem(judge) for sample in samples),
        conversations=len({sample.conversation for sample in judged}),
        flaws=_flaws(samples),
        worst=tuple(map(_shortened, least_friendly(judged, judge, _WORST_REPLIES))),
    )


def tally_comparison(
    ours: Sequence[Sample], theirs: Sequence[Sample], judge: str, champion: str
) -> Comparison:
    pairs = paired(ours, theirs, judge)
    problems = [problem for sample in theirs if (problem := sample.problem(judge))]
    found = Comparison(champion=champion, pairs=len(pairs), failed=len(problems), errors=commonest(problems))
    if not pairs:
        return found
    differences = [_friendly(our, judge) - _friendly(their, judge) for our, their in pairs]
    low, high = interval_of([our for our, _ in pairs], [(each + 1) / 2 for each in differences])
    return found.model_copy(
        update={
            "champion_score": fmean(_friendly(their, judge) for _, their in pairs),
            "difference": fmean(differences),
            "interval": (2 * low - 1, 2 * high - 1),
        }
    )


def paired(ours: Sequence[Sample], theirs: Sequence[Sample], judge: str) -> list[tuple[Sample, Sample]]:
    others = {sample.number: sample for sample in theirs if not sample.problem(judge)}
    return [(our, others[our.number]) for our in ours if our.number in others and not our.problem(judge)]


def interval_of(samples: Sequence[Sample], values: Iterable[float]) -> Interval:
    """For the mean of `values`, one for each sample."""
    by_conversation = defaultdict(list)
    for sample, value in zip(samples, values, strict=True):
        by_conversation[sample.conversation].append(value)
    return confidence_interval(by_conversation.values())


def least_friendly(samples: Iterable[Sample], judge: str, most: int | None = None) -> list[JudgedReply]:
    judged = [(p, sample) for sample in samples if (p := sample.judgements.get(judge)) is not None]
    judged.sort(key=lambda pair: pair[0])
    return [JudgedReply(context=each.context, reply=each.reply, probability=p) for p, each in judged[:most]]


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
