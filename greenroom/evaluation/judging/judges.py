"""The judges that a policy names. A URL is a chat model; all others share one child process."""

import contextlib
import json
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, Literal

from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.judge import Judge, JudgeInput, PreferenceJudge, ReplyPair
from greenroom.formats.urls import is_url
from greenroom.serving.reward import flaws
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.system.waiting import Deadline

if TYPE_CHECKING:
    from greenroom.evaluation.judging.chat_model import ChatModel


logger = logging.getLogger(__name__)


Role = Literal["judge", "reward", "fluency"]


class LocalModel:
    def __init__(self, child: "Child", role: Role, model: str, friendly_label: str | None) -> None:
        self._child = child
        self._which = [role, model, friendly_label or ""]
        self._called = f"{'fluency model' if role == 'fluency' else 'judge'} {model}"
        child.send({"model": self._which})

    @property
    def name(self) -> str:
        return str(self._card["name"])

    @property
    def measures_relevance(self) -> bool:
        return bool(self._card["measures_relevance"])

    def friendliness(self, judge_inputs: Sequence[JudgeInput]) -> list[float]:
        return self.rate(judge_inputs)

    def rate(self, judge_inputs: Sequence[JudgeInput]) -> list[float]:
        """A judge's probabilities, a reward model's rewards, or a fluency model's figures."""
        return list(self._ask(judge_inputs, "load and read the replies")["ratings"])

    @cached_property
    def _card(self) -> Any:
        return self._ask([], "download and load")

    def _ask(self, judge_inputs: Sequence[JudgeInput], awaited: str) -> Any:
        self._child.send({"model": self._which, "remarks": judge_inputs})
        return self._child.answer(self._called, awaited)


class Child:
    def __init__(self, process: subprocess.Popen[bytes], stderr: IO[bytes], deadline: Deadline) -> None:
        assert process.stdin and process.stdout
        self._process = process
        self._requests = process.stdin
        self._answers = process.stdout
        self._stderr = stderr
        self._deadline = deadline
        self._unread = b""

    def load(self, role: Role, model: str, friendly_label: str | None = None) -> LocalModel:
        return LocalModel(self, role, model, friendly_label)

    def send(self, request: object) -> None:
        unsent = json.dumps(request).encode() + b"\n"
        # A child that has died says why in what it left to read.
        with contextlib.suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self._requests.write(unsent) :]

    def answer(self, model: str, awaited: str) -> Any:
        while "note" in (message := self._next_message(model, f"the {model} to {awaited}")):
            logger.info("%s", message["note"])
        if "refusal" in message:
            raise BadInputError(f"The {model} cannot be used: {message['refusal']}")
        if "error" in message:
            raise GreenroomError(f"The {model} failed: {message['error']}")
        return message

    def _next_message(self, model: str, awaited: str) -> Any:
        poller = select.poll()
        poller.register(self._answers, select.POLLIN)
        while b"\n" not in self._unread:
            if poller.poll(1000 * self._deadline.next_wait(awaited)):
                if not (chunk := self._answers.read(65536)):
                    raise GreenroomError(f"The {model} {self._how_it_died()}")
                self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def _how_it_died(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return (
                "was killed (SIGKILL), most likely for lack of memory. Free some, or choose a smaller judge."
            )
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 1000))
        last_lines = self._stderr.read().decode(errors="replace").strip()
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return f"{how}. Its last lines:\n{last_lines}" if last_lines else f"{how}."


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


@contextlib.contextmanager
def start_child(deadline: Deadline) -> Iterator["Child"]:
    """Apart from loading, the child computes only while it is asked."""
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            # -P keeps files in the working directory from shadowing modules.
            [sys.executable, "-P", "-m", "greenroom.evaluation.judging.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            bufsize=0,
            # Ctrl-C is for the parent, which would otherwise take the child's death for the cause.
            start_new_session=True,
        )
        with process:
            try:
                yield Child(process, stderr, deadline)
            finally:
                process.kill()
                process.wait()


class RewardJudge:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def judges_quality(self) -> bool:
        return not self._model.measures_relevance

    def wins(self, reply_pairs: Sequence[ReplyPair]) -> list[float]:
        judge_inputs = list(
            {judge_input: None for reply_pair in reply_pairs for judge_input in _remarks(reply_pair)}
        )
        reward = dict(zip(judge_inputs, self._model.rate(judge_inputs), strict=True))

        def outcome(reply_pair: ReplyPair) -> float:
            # Reward models like an echo of the user. As in the chat front, a flaw loses whatever its reward.
            found = flaws([reply_pair.ours, reply_pair.theirs], reply_pair.conversation)
            ours, theirs = (
                (-flaw, reward[each]) for flaw, each in zip(found, _remarks(reply_pair), strict=True)
            )
            return 0.5 if ours == theirs else float(ours > theirs)

        return [outcome(reply_pair) for reply_pair in reply_pairs]


def _remarks(reply_pair: ReplyPair) -> tuple[JudgeInput, JudgeInput]:
    context = reply_pair.conversation.transcript
    return JudgeInput(context, reply_pair.ours), JudgeInput(context, reply_pair.theirs)
