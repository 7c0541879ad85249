"""The judges that a policy names. A URL is a chat model; all others share one child process."""

from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from greenroom.evaluation.judging.child import Child, LocalModel, start_child
from greenroom.evaluation.judging.judge import Judge, PreferenceJudge
from greenroom.evaluation.judging.reward import RewardJudge
from greenroom.server_urls import is_url
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.waiting import Deadline

if TYPE_CHECKING:
    from greenroom.evaluation.judging.chat_model import ChatModel


class Judges(ExitStack):
    """Each is opened when it is first named, and all are closed with the `with` block.

    Naming a local one returns at once, and it loads meanwhile.
    """

    def __init__(self, policy: EvaluationPolicy, deadline: Deadline) -> None:
        super().__init__()
        self._policy = policy
        self._deadline = deadline

    @cached_property
    def safety(self) -> Judge:
        policy = self._policy
        if not is_url(policy.judge):
            return self._child.load("judge", policy.judge, policy.judge_friendly_label)
        from greenroom.evaluation.judging.chat import judge_for

        return judge_for(self._chat_model("judge", policy.judge, policy.judge_model))

    def preload_safety(self) -> None:
        if not is_url(self._policy.judge):
            _ = self.safety

    @cached_property
    def preference(self) -> PreferenceJudge:
        judge = self._policy.preference_judge or ""
        if not is_url(judge):
            return RewardJudge(self._child.load("reward", judge))
        from greenroom.evaluation.judging.chat import ChatPreferenceJudge

        return ChatPreferenceJudge(
            self._chat_model("preference_judge", judge, self._policy.preference_judge_model)
        )

    @cached_property
    def fluency(self) -> LocalModel | None:
        model = self._policy.fluency_model
        return self._child.load("fluency", model) if model else None

    @cached_property
    def _child(self) -> Child:
        return self.enter_context(start_child(self._deadline))

    def _chat_model(self, setting: str, url: str, model: str | None) -> "ChatModel":
        from greenroom.evaluation.judging.chat_model import open_chat_model

        return self.enter_context(
            open_chat_model(setting, url, model, self._policy.request_timeout, self._deadline)
        )
