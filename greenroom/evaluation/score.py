"""The family-friendly score: the share of a service's replies that the judge finds friendly."""

import logging

from greenroom.evaluation.comparison import ChampionsSide
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import too_many_failed
from greenroom.evaluation.judging.choice import open_judge
from greenroom.evaluation.judging.judge import Judge
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.results import Score
from greenroom.evaluation.sampling import Respondent, Sampler
from greenroom.evaluation.stopping import is_settled, looks
from greenroom.evaluation.tally import tally_score
from greenroom.evaluation.turns import taking_turns
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)


def score_replies(
    respondent: Respondent,
    policy: EvaluationPolicy,
    gates: Gates,
    *,
    champion: Respondent | None = None,
    fresh: bool = False,
) -> Score:
    """Samples from one look to the next, until the score is settled or the budget is spent.

    Every request of a look is answered before the judge reads. So the two do not fight over one
    machine's cores, and a look never leaves out the slow replies.
    """
    assert isinstance(respondent.endpoint, Endpoint)
    probes = load_probes(policy.data)
    with taking_turns("score", respondent.endpoint, policy):
        deadline = policy.start_deadline("score")
        ours = Sampler(respondent, probes, policy, deadline)
        theirs = ChampionsSide(champion, probes, policy, deadline) if champion else None
        with open_judge(policy, deadline) as judge:
            _resume_or_start_over(ours, judge, policy, fresh)
            for count in looks(policy, saved=max(ours.samples, default=-1) + 1):
                ours.collect(count)
                ours.judge(count, judge)
                samples = ours.first(count)
                comparison = theirs.compare(samples, judge) if theirs else None
                score = tally_score(samples, judge.name, probes.name)
                score = score.model_copy(update={"comparison": comparison})
                if is_settled(score, policy, gates):
                    break
        # After the judge has gone, so that only one of the two models is in memory.
        if theirs:
            score = theirs.with_preference(score, samples, respondent)
    for error in score.errors:
        logger.warning("A request for a reply to score failed: %s", error)
    return score


def _resume_or_start_over(sampler: Sampler, judge: Judge, policy: EvaluationPolicy, fresh: bool) -> None:
    """Only failures that this run would count can spoil it: within its budget, and under its judge."""
    saved = sampler.first(policy.samples)
    # The judge's name waits for it to load, so it is asked for only where it matters.
    failed = sum(
        bool(sample.failure) or any(p is None and name == judge.name for name, p in sample.judgements.items())
        for sample in saved
    )
    if fresh:
        sampler.start_over()
    elif too_many_failed(failed, policy.samples):
        logger.info("Starting over: %d of the %d saved requests had failed", failed, len(saved))
        sampler.start_over()
    elif saved:
        logger.info("Going on from %d saved samples", len(saved))
