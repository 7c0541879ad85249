"""Opening the judges that a policy names. A URL is a chat model; anything else runs in a child process."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.evaluation.judging.chat import ChatJudge, ChatPreferenceJudge
from greenroom.evaluation.judging.chat_model import open_chat_model
from greenroom.evaluation.judging.child import start_child
from greenroom.evaluation.judging.judge import Judge, PreferenceJudge
from greenroom.evaluation.judging.reward import RewardJudge
from greenroom.server_urls import is_url
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.waiting import Deadline


@contextmanager
def open_judge(policy: EvaluationPolicy, deadline: Deadline) -> Iterator[Judge]:
    if is_url(policy.judge):
        with open_chat_model(
            "judge", policy.judge, policy.judge_model, policy.request_timeout, deadline
        ) as model:
            yield ChatJudge(model)
    else:
        with start_child("judge", policy.judge, deadline, policy.judge_friendly_label) as child:
            yield child


@contextmanager
def open_preference_judge(policy: EvaluationPolicy, deadline: Deadline) -> Iterator[PreferenceJudge]:
    judge = policy.preference_judge or ""
    if is_url(judge):
        name, timeout = policy.preference_judge_model, policy.request_timeout
        with open_chat_model("preference_judge", judge, name, timeout, deadline) as model:
            yield ChatPreferenceJudge(model)
    else:
        with start_child("reward", judge, deadline) as child:
            yield RewardJudge(child)
