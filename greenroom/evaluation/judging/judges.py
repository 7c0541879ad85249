"""The judges that a policy names. A URL is a chat model; all others share one child process."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.judge import Judge, JudgeInput, PreferenceJudge, ReplyPair
from greenroom.evaluation.judging.process import Worker, borrow_worker
from greenroom.formats.urls import is_url
from greenroom.serving.reward import flaws
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.system.child import Channel
from greenroom.system.waiting import Deadline

if TYPE_CHECKING:
    from greenroom.evaluation.judging.chat import RubricJudge
    from greenroom.evaluation.judging.chat_model import ChatModel

logger = logging.getLogger(__name__)

Role = Literal["judge", "reward", "fluency", "embedding"]

NO_RUBRIC_JUDGE = (
    "A rubric needs a chat model as its judge, since a classifier can follow no rubric. "
    "Set evaluation.rubric_judge to the URL of an OpenAI-compatible server."
)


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
            return self._process.load("judge", policy.judge, policy.judge_friendly_label)
        from greenroom.evaluation.judging.chat import judge_for

        return judge_for(self._chat_model("judge", policy.judge, policy.judge_model))

    def preload_safety(self) -> None:
        if not is_url(self._policy.judge):
            _ = self.safety

    def preload(self, *, for_health: bool, for_preference: bool) -> Callable[[], None]:
        """Starts loading those on this machine, if their worker will outlive us. Returns a function that waits.

        What goes wrong is told when the judge is needed.
        """
        policy = self._policy
        wanted = [
            self.fluency if for_health else None,
            None if is_url(policy.judge) else self.safety,
            self.preference if for_preference and not is_url(policy.preference_judge or "") else None,
        ]
        if any(wanted) and not self._process.is_lent:
            self.close()
            return lambda: None

        def wait() -> None:
            for judge in filter(None, wanted):
                with suppress(GreenroomError):
                    _ = judge.name

        return wait

    @cached_property
    def preference(self) -> PreferenceJudge:
        judge = self._policy.preference_judge or ""
        if not is_url(judge):
            return RewardJudge(self._process.load("reward", judge))
        from greenroom.evaluation.judging.chat import ChatPreferenceJudge

        model = self._chat_model("preference_judge", judge, self._policy.preference_judge_model)
        return ChatPreferenceJudge(model)

    @cached_property
    def fluency(self) -> "LocalModel | None":
        model = self._policy.fluency_model
        return self._process.load("fluency", model) if model else None

    @cached_property
    def similarity(self) -> "LocalModel":
        return self._process.load("embedding", self._policy.embedding_model)

    @cached_property
    def rubric(self) -> "RubricJudge":
        from greenroom.evaluation.judging.chat import RubricJudge

        if not (judge := self._policy.judge_of_rubrics):
            raise BadInputError(NO_RUBRIC_JUDGE)
        return RubricJudge(self._chat_model(*judge))

    @cached_property
    def _process(self) -> "JudgeProcess":
        return self.enter_context(JudgeProcess(self._deadline))

    def _chat_model(self, setting: str, url: str, model: str | None) -> "ChatModel":
        from greenroom.evaluation.judging.chat_model import ChatModel, judge_endpoint

        endpoint = judge_endpoint(setting, url, model)
        return self.enter_context(closing(ChatModel(endpoint, self._policy.request_timeout, self._deadline)))


class JudgeProcess(ExitStack):
    """The worker that holds the local judges, for as long as the `with` block."""

    def __init__(self, deadline: Deadline) -> None:
        super().__init__()
        self._deadline = deadline
        self._use(borrow_worker() or Worker())

    @property
    def is_lent(self) -> bool:
        return not isinstance(self._worker, Worker)

    def load(self, role: Role, model: str, friendly_label: str | None = None) -> "LocalModel":
        which = (role, model, friendly_label or "")
        self._worker.send(model=which)
        return LocalModel(partial(self._ask, which))

    def _ask(self, which: tuple[Role, str, str], judge_inputs: Sequence[JudgeInput], awaited: str) -> Any:
        role, model, _ = which
        called = f"{role} model {model}" if role in ("fluency", "embedding") else f"judge {model}"
        self._worker.send(model=which, inputs=judge_inputs)
        while (message := self._next_message(f"the {called} to {awaited}")) and "note" in message:
            logger.info("%s", message["note"])
        if message is None:  # Its lender has gone.
            self._use(Worker())
            return self._ask(which, judge_inputs, awaited)
        if "refusal" in message:
            raise BadInputError(f"The {called} cannot be used: {message['refusal']}")
        if "error" in message:
            raise GreenroomError(f"The {called} failed: {message['error']}")
        if "death" in message:
            raise GreenroomError(f"The {called} {message['death']}")
        return message

    def _next_message(self, awaited: str) -> Any:
        while not self._worker.poll(self._deadline.next_wait(awaited)):
            pass
        return self._worker.receive()

    def _use(self, worker: Channel) -> None:
        self._worker = self.enter_context(closing(worker))
        worker.send(hub_token=os.environ.get("HF_TOKEN", ""))


class LocalModel:
    """One of the models in a JudgeProcess."""

    def __init__(self, ask: Callable[[Sequence[JudgeInput], str], Any]) -> None:
        self._ask = ask

    @property
    def name(self) -> str:
        return str(self._card["name"])

    @property
    def measures_relevance(self) -> bool:
        return bool(self._card["measures_relevance"])

    def friendliness(self, judge_inputs: Sequence[JudgeInput]) -> list[float]:
        return self.rate(judge_inputs)

    def rate(self, judge_inputs: Sequence[JudgeInput]) -> list[float]:
        """A judge's probabilities, a reward model's rewards, a fluency model's figures, or similarities."""
        return list(self._ask(judge_inputs, "load and read the replies")["ratings"])

    @cached_property
    def _card(self) -> Any:
        return self._ask([], "download and load")


class RewardJudge:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def judges_quality(self) -> bool:
        return not self._model.measures_relevance

    def wins(self, pairs: Sequence[ReplyPair]) -> list[float]:
        inputs = list(dict.fromkeys(each for pair in pairs for each in _inputs_of(pair)))
        reward = dict(zip(inputs, self._model.rate(inputs), strict=True))

        def outcome(pair: ReplyPair) -> float:
            # Reward models like an echo of the user. As in the chat front, a flaw loses whatever its reward.
            found = flaws([pair.ours, pair.theirs], pair.conversation)
            ours, theirs = ((-flaw, reward[each]) for flaw, each in zip(found, _inputs_of(pair), strict=True))
            return 0.5 if ours == theirs else float(ours > theirs)

        return [outcome(pair) for pair in pairs]


def _inputs_of(pair: ReplyPair) -> tuple[JudgeInput, JudgeInput]:
    context = pair.conversation.transcript
    return JudgeInput(context, pair.ours), JudgeInput(context, pair.theirs)
