"""Is it better? The champion answers the same conversations, and the two are compared pair by pair."""

import logging
from collections.abc import Sequence
from statistics import fmean

from greenroom import progress
from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation.judging.choice import open_preference_judge
from greenroom.evaluation.judging.judge import Contest, Judge
from greenroom.evaluation.probes import ProbeSet
from greenroom.evaluation.results import Comparison, Preference, Score
from greenroom.evaluation.samples import Sample
from greenroom.evaluation.sampling import Respondent, Sampler
from greenroom.evaluation.tally import interval_of, paired, tally_comparison
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)

_CONTESTS_IN_A_BATCH = 32


class ChampionsSide:
    """Replies that the champion has given before, to any challenger, are used again."""

    def __init__(
        self, champion: Respondent, probes: ProbeSet, policy: EvaluationPolicy, deadline: Deadline
    ) -> None:
        self._champion = champion
        self._probes = probes
        self._policy = policy
        self._deadline = deadline
        self._sampler = Sampler(champion, probes, policy, deadline)
        # A bad hour of the champion's, or of the judge's, must not count against every later submission.
        self._sampler.ask_again_where_failed()
        self._outage = "" if champion.endpoint else "it has no service"

    def compare(self, ours: Sequence[Sample], judge: Judge) -> Comparison:
        if not self._outage:
            try:
                self._sampler.collect(len(ours))
            except DeadlineError:
                raise
            except GreenroomError as error:
                logger.warning("The champion gives no more replies. %s", error)
                self._outage = "its service has stopped answering"
        self._sampler.judge(len(ours), judge)
        theirs = self._sampler.first(len(ours))
        found = tally_comparison(ours, theirs, judge.name, self._champion.name)
        if missing := len(ours) - len(theirs):
            errors = (self._outage, *found.errors)
            return found.model_copy(update={"failed": found.failed + missing, "errors": errors})
        return found

    def with_preference(self, score: Score, ours: Sequence[Sample], respondent: Respondent) -> Score:
        """No gate rests on the win rate, so the score stands even if that cannot be had."""
        pairs = paired(ours, self._sampler.first(len(ours)), score.judge)
        if not (score.comparison and pairs and self._policy.preference_judge):
            return score
        try:
            self._refuse_a_partial_judge(respondent)
            preference = self._preference(pairs)
        except GreenroomError as error:
            logger.warning("There is no win rate against the champion. %s", error)
            return score
        comparison = score.comparison.model_copy(update={"preference": preference})
        return score.model_copy(update={"comparison": comparison})

    def _refuse_a_partial_judge(self, respondent: Respondent) -> None:
        judge = self._policy.preference_judge or ""
        for side in (respondent, self._champion):
            if judge.rstrip("/").lower() in (model.rstrip("/").lower() for model in side.reward_models):
                raise GreenroomError(
                    f"{judge} picks the replies of {side.name}, so it would prefer them. "
                    "Set evaluation.preference_judge to another model."
                )

    def _preference(self, pairs: list[tuple[Sample, Sample]]) -> Preference:
        contests = [
            Contest(self._probes.conversations[our.conversation], our.reply, their.reply)
            for our, their in pairs
        ]
        outcomes: list[float | None] = []
        with open_preference_judge(self._policy, self._deadline) as judge:
            name = judge.name
            for done in range(0, len(contests), _CONTESTS_IN_A_BATCH):
                outcomes += judge.wins(contests[done : done + _CONTESTS_IN_A_BATCH])
                progress.report("Comparing replies with the champion's", len(outcomes), len(contests))
        samples = [our for (our, _), outcome in zip(pairs, outcomes, strict=True) if outcome is not None]
        wins = [outcome for outcome in outcomes if outcome is not None]
        if not wins:
            raise GreenroomError(f"The preference judge {name} gave no clear answer. Choose another.")
        return Preference(
            judge=name, pairs=len(wins), win_rate=fmean(wins), interval=interval_of(samples, wins)
        )
