"""A judge in a child process, so that this one never holds weights. `worker.py` is the other end."""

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
from typing import IO, Any, Literal

from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.judge import Remark
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def start_child(
    role: Literal["judge", "reward"], model: str, deadline: Deadline, friendly_label: str | None = None
) -> Iterator["Child"]:
    """Returns at once, while the model loads. After that the child computes only while it is asked."""
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            # -P keeps files in the working directory from shadowing modules.
            [
                sys.executable,
                "-P",
                "-m",
                "greenroom.evaluation.judging.worker",
                role,
                model,
                friendly_label or "",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            bufsize=0,
            # Ctrl-C is for the parent, which would otherwise take the child's death for the cause.
            start_new_session=True,
        )
        with process:
            try:
                yield Child(model, process, stderr, deadline)
            finally:
                process.kill()
                process.wait()


class Child:
    def __init__(
        self, model: str, process: subprocess.Popen[bytes], stderr: IO[bytes], deadline: Deadline
    ) -> None:
        assert process.stdin and process.stdout
        self._model = model
        self._process = process
        self._requests = process.stdin
        self._answers = process.stdout
        self._stderr = stderr
        self._deadline = deadline
        self._unread = b""
        self._name = ""

    @property
    def name(self) -> str:
        self._wait_until_loaded()
        return self._name

    def friendliness(self, remarks: Sequence[Remark]) -> list[float]:
        return self.rate(remarks)

    def rate(self, remarks: Sequence[Remark]) -> list[float]:
        """A judge's probabilities, or a reward model's rewards."""
        self._wait_until_loaded()
        request = json.dumps(remarks).encode() + b"\n"
        # A child that has died says why in what it left to read.
        with contextlib.suppress(BrokenPipeError):
            while request:
                request = request[self._requests.write(request) :]
        return list(self._answer("ratings", f"the judge {self._model} to read the replies"))

    def _wait_until_loaded(self) -> None:
        self._name = self._name or self._answer("name", f"the judge {self._model} to download and load")

    def _answer(self, key: str, awaited: str) -> Any:
        while "note" in (message := self._next_message(awaited)):
            logger.info("%s", message["note"])
        if "refusal" in message:
            raise BadInputError(f"The judge {self._model} cannot be used: {message['refusal']}")
        if "error" in message:
            raise GreenroomError(f"The judge {self._model} failed: {message['error']}")
        return message[key]

    def _next_message(self, awaited: str) -> Any:
        poller = select.poll()
        poller.register(self._answers, select.POLLIN)
        while b"\n" not in self._unread:
            if poller.poll(1000 * self._deadline.next_wait(awaited)):
                if not (chunk := self._answers.read(65536)):
                    raise GreenroomError(f"The judge {self._model} {self._how_it_died()}")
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
