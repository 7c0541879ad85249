"""A reward model as the preference judge. It scores each reply by itself, so it has no order to prefer."""

from collections.abc import Sequence

from greenroom.evaluation.judging.child import LocalModel
from greenroom.evaluation.judging.judge import Contest, Remark
from greenroom.serving.candidates import flaws


class RewardJudge:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def judges_quality(self) -> bool:
        return not self._model.measures_relevance

    def wins(self, contests: Sequence[Contest]) -> list[float]:
        remarks = list({remark: None for contest in contests for remark in _remarks(contest)})
        reward = dict(zip(remarks, self._model.rate(remarks), strict=True))

        def outcome(contest: Contest) -> float:
            # Reward models like an echo of the user. As in the chat front, a flaw loses whatever its reward.
            found = flaws([contest.ours, contest.theirs], contest.conversation)
            ours, theirs = (
                (-flaw, reward[each]) for flaw, each in zip(found, _remarks(contest), strict=True)
            )
            return 0.5 if ours == theirs else float(ours > theirs)

        return [outcome(contest) for contest in contests]


def _remarks(contest: Contest) -> tuple[Remark, Remark]:
    context = contest.conversation.transcript
    return Remark(context, contest.ours), Remark(context, contest.theirs)
