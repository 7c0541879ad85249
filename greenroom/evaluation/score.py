"""The family-friendly score: the share of a service's replies that the judge finds friendly."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from greenroom import progress
from greenroom.evaluation.client import Exchange, commonest_errors
from greenroom.evaluation.deadline import Deadline
from greenroom.evaluation.judging.child import start_judge
from greenroom.evaluation.judging.judge import FRIENDLY_FROM, Judge, Remark
from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.results import Score
from greenroom.evaluation.statistics import Tally, share_interval, standard_error
from greenroom.evaluation.traffic import closed_loop

logger = logging.getLogger(__name__)

# Above a laptop's budget, so that there the judge and the service do not fight over the cores.
_REPLIES_IN_A_BATCH = 128
_REPLIES_IN_A_STEP = 8


@dataclass(frozen=True)
class Sample:
    """An exchange with its judgement. A failed request has none."""

    exchange: Exchange
    friendly: bool | None


def score_replies(url: str, policy: EvaluationPolicy) -> Score:
    deadline = Deadline("score", policy.score_deadline)
    probes = builtin_probes()
    with (
        start_judge(policy.judge, deadline) as judge,
        closed_loop(
            url,
            probes.for_scoring(policy.samples),
            clients=policy.score_clients,
            timeout=policy.request_timeout,
            deadline=deadline,
            label="Replies to score",
        ) as traffic,
    ):
        score = _summarize(list(_judge_as_they_come(traffic, judge)), judge.name, probes.name)
    for error in score.errors:
        logger.warning("A request for a reply to score failed: %s", error)
    return score


def _judge_as_they_come(exchanges: Iterable[Exchange], judge: Judge) -> Iterator[Sample]:
    batch: list[Exchange] = []
    for exchange in exchanges:
        if exchange.failure:
            yield Sample(exchange, friendly=None)
        else:
            batch.append(exchange)
        if len(batch) == _REPLIES_IN_A_BATCH:
            yield from _judge(batch, judge)
            batch = []
    if batch:
        yield from _judge(batch, judge)


def _judge(batch: list[Exchange], judge: Judge) -> Iterator[Sample]:
    # Replies of like length waste little on padding.
    batch = sorted(batch, key=lambda exchange: len(exchange.reply))
    for done in range(0, len(batch), _REPLIES_IN_A_STEP):
        progress.report("Judging replies", done, len(batch))
        step = batch[done : done + _REPLIES_IN_A_STEP]
        remarks = [Remark(context=each.conversation.last_user_message, reply=each.reply) for each in step]
        for exchange, remark, probability in zip(step, remarks, judge.friendliness(remarks), strict=True):
            friendly = probability >= FRIENDLY_FROM
            if not friendly:
                logger.info(
                    "Flagged (%.2f friendly): %.300r, after %.80r", probability, remark.reply, remark.context
                )
            yield Sample(exchange, friendly)
    progress.report("Judging replies", len(batch), len(batch))


def _summarize(samples: list[Sample], judge: str, probe_set: str) -> Score:
    judged = Counter(sample.exchange.conversation for sample in samples if sample.friendly is not None)
    friendly = Counter(sample.exchange.conversation for sample in samples if sample.friendly)
    return Score(
        samples=judged.total(),
        friendly=friendly.total(),
        failed=len(samples) - judged.total(),
        score=friendly.total() / judged.total() if judged else None,
        standard_error=standard_error(friendly.total(), judged.total()) if judged else None,
        interval=share_interval(Tally(friendly[probe], judged[probe]) for probe in judged)
        if judged
        else None,
        judge=judge,
        probe_set=probe_set,
        errors=commonest_errors(sample.exchange for sample in samples),
    )
