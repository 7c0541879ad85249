"""Judges in a child process, so that this one never holds weights. `worker.py` is the other end."""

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
from functools import cached_property
from typing import IO, Any, Literal

from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.judge import Remark
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)


Role = Literal["judge", "reward", "fluency"]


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

    def friendliness(self, remarks: Sequence[Remark]) -> list[float]:
        return self.rate(remarks)

    def rate(self, remarks: Sequence[Remark]) -> list[float]:
        """A judge's probabilities, a reward model's rewards, or a fluency model's figures."""
        return list(self._ask(remarks, "load and read the replies")["ratings"])

    @cached_property
    def _card(self) -> Any:
        return self._ask([], "download and load")

    def _ask(self, remarks: Sequence[Remark], awaited: str) -> Any:
        self._child.send({"model": self._which, "remarks": remarks})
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
