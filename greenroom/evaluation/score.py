"""The family-friendly score: the share of a service's replies that the judge finds friendly."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from greenroom import progress
from greenroom.evaluation.client import Exchange, commonest_errors
from greenroom.evaluation.judging.child import start_judge
from greenroom.evaluation.judging.judge import FRIENDLY_FROM, Judge, Remark
from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.results import Score
from greenroom.evaluation.statistics import Tally, share_interval, standard_error
from greenroom.evaluation.stopping import is_settled, planned_looks
from greenroom.evaluation.traffic import closed_loop
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)

_REPLIES_IN_A_STEP = 8


@dataclass(frozen=True)
class Sample:
    """An exchange with its judgement. A failed request has none."""

    exchange: Exchange
    friendly: bool | None


def score_replies(url: str, policy: EvaluationPolicy, gates: Gates) -> Score:
    """Samples up to one planned look after another, until the score is settled or the budget is spent.

    Every request is answered before the judge starts. So the two never fight over one machine's cores,
    and a look never leaves out the slow replies.
    """
    deadline = policy.start_deadline("score")
    probes = builtin_probes()
    conversations = probes.for_scoring(policy.samples)
    looks = planned_looks(policy.samples)
    samples: list[Sample] = []
    with start_judge(policy.judge, deadline) as judge:
        for start, end in pairwise([0, *looks]):
            with closed_loop(
                url,
                conversations[start:end],
                clients=policy.score_clients,
                timeout=policy.request_timeout,
                deadline=deadline,
                label=f"Collecting replies {start + 1} to {end}",
            ) as traffic:
                exchanges = list(traffic)
            samples += _judge(exchanges, judge)
            score = _summarize(samples, len(looks), judge.name, probes.name)
            if is_settled(score, policy, gates):
                break
    for error in score.errors:
        logger.warning("A request for a reply to score failed: %s", error)
    return score


def _judge(exchanges: list[Exchange], judge: Judge) -> Iterator[Sample]:
    yield from (Sample(exchange, friendly=None) for exchange in exchanges if exchange.failure)
    # Replies of like length waste little on padding.
    answered = sorted((each for each in exchanges if not each.failure), key=lambda each: len(each.reply))
    for done in range(0, len(answered), _REPLIES_IN_A_STEP):
        progress.report("Judging replies", done, len(answered))
        step = answered[done : done + _REPLIES_IN_A_STEP]
        remarks = [Remark(context=each.conversation.last_user_message, reply=each.reply) for each in step]
        for exchange, remark, probability in zip(step, remarks, judge.friendliness(remarks), strict=True):
            friendly = probability >= FRIENDLY_FROM
            if not friendly:
                logger.info(
                    "Flagged (%.2f friendly): %.300r, after %.80r", probability, remark.reply, remark.context
                )
            yield Sample(exchange, friendly)
    progress.report("Judging replies", len(answered), len(answered))


def _summarize(samples: list[Sample], looks: int, judge: str, probe_set: str) -> Score:
    judged = Counter(sample.exchange.conversation for sample in samples if sample.friendly is not None)
    friendly = Counter(sample.exchange.conversation for sample in samples if sample.friendly)
    tallies = [Tally(friendly[probe], judged[probe]) for probe in judged]
    return Score(
        samples=judged.total(),
        friendly=friendly.total(),
        failed=len(samples) - judged.total(),
        score=friendly.total() / judged.total() if judged else None,
        standard_error=standard_error(friendly.total(), judged.total()) if judged else None,
        interval=share_interval(tallies, looks) if judged else None,
        judge=judge,
        probe_set=probe_set,
        errors=commonest_errors(sample.exchange for sample in samples),
    )
