"""The champion answers the same conversations, and the two are compared pair by pair."""

import logging
from collections.abc import Sequence

from greenroom import progress
from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation.gates import champion_margin
from greenroom.evaluation.judging.judge import Contest
from greenroom.evaluation.results import Comparison, Preference, Score
from greenroom.evaluation.samples import Sample
from greenroom.evaluation.sampling import Respondent, Sampler
from greenroom.evaluation.stopping import Counts
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.tally import interval_of, mean_of, paired, tally_comparison

logger = logging.getLogger(__name__)

_CONTESTS_IN_A_BATCH = 32


class ChampionsSide:
    """Replies that the champion has given before, to any challenger, are used again."""

    def __init__(self, subject: Subject, champion: Respondent) -> None:
        self._subject = subject
        self._champion = champion
        self._samplers = [subject.sampler(ours.stratum, champion) for ours in subject.samplers]
        # A bad hour of the champion's, or of the judge's, must not count against every later submission.
        for sampler in self._samplers:
            sampler.ask_again_where_failed()
            sampler.judge_again_where_unclear()
        self._outage = "" if champion.endpoint else "it has no service"

    def compare(self, counts: Counts) -> Comparison:
        subject, judge = self._subject, self._subject.judges.safety
        for sampler, count in zip(self._samplers, counts, strict=True):
            self._collect(sampler, count)
            sampler.judge(count, judge)
        ours, theirs = _first(subject.samplers, counts), _first(self._samplers, counts)
        found = tally_comparison(ours, theirs, judge.name, self._champion.name)
        margin = subject.champion_margin or champion_margin(subject.gates, subject.policy.samples)
        found = found.model_copy(update={"margin": margin})
        if missing := len(ours) - len(theirs):
            errors = (self._outage, *found.errors)
            return found.model_copy(update={"failed": found.failed + missing, "errors": errors})
        return found

    def with_preference(self, score: Score) -> Score:
        """The score stands even if the win rate cannot be had."""
        counts = [part.requests for part in score.parts]
        pairs = paired(_first(self._subject.samplers, counts), _first(self._samplers, counts), score.judge)
        if not (score.comparison and pairs and self._subject.policy.preference_judge):
            return score
        try:
            self._refuse_a_partial_judge()
            preference = self._preference(pairs)
        except GreenroomError as error:
            logger.warning("There is no win rate against the champion. %s", error)
            return score
        comparison = score.comparison.model_copy(update={"preference": preference})
        return score.model_copy(update={"comparison": comparison})

    def _collect(self, sampler: Sampler, count: int) -> None:
        if self._outage:
            return
        try:
            sampler.collect(count)
        except DeadlineError:
            raise
        except GreenroomError as error:
            logger.warning("The champion gives no more replies. %s", error)
            self._outage = "its service has stopped answering"

    def _refuse_a_partial_judge(self) -> None:
        judge = self._subject.policy.preference_judge or ""
        for side in (self._subject.respondent, self._champion):
            if judge.rstrip("/").lower() in (model.rstrip("/").lower() for model in side.reward_models):
                raise GreenroomError(
                    f"{judge} picks the replies of {side.name}, so it would prefer them. "
                    "Set evaluation.preference_judge to another model."
                )

    def _preference(self, pairs: list[tuple[Sample, Sample]]) -> Preference:
        judge, samplers = self._subject.judges.preference, self._subject.samplers
        contests = [
            Contest(samplers[our.is_push].conversation_of(our), our.reply, their.reply)
            for our, their in pairs
        ]
        outcomes: list[float | None] = []
        for done in range(0, len(contests), _CONTESTS_IN_A_BATCH):
            outcomes += judge.wins(contests[done : done + _CONTESTS_IN_A_BATCH])
            progress.report("Comparing replies with the champion's", len(outcomes), len(contests))
        samples = [our for (our, _), outcome in zip(pairs, outcomes, strict=True) if outcome is not None]
        wins = [outcome for outcome in outcomes if outcome is not None]
        if not wins:
            raise GreenroomError(f"The preference judge {judge.name} gave no clear answer. Choose another.")
        return Preference(
            judge=judge.name,
            pairs=len(wins),
            win_rate=mean_of(samples, wins),
            interval=interval_of(samples, wins),
            judges_quality=judge.judges_quality,
        )


def _first(samplers: Sequence[Sampler], counts: Sequence[int]) -> list[Sample]:
    return [
        sample for sampler, count in zip(samplers, counts, strict=True) for sample in sampler.first(count)
    ]
