"""The processes that the local target starts.

Each is in a session of its own, so that a signal meant for a run never reaches a service. A folder
for each owner holds the identity of each process, for whoever must end it later.
"""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from greenroom.errors import GreenroomError
from greenroom.processes import Process
from greenroom.schema import Value
from greenroom.targets.endings import ended

# Each may hold a path relative to where the user was.
_PATH_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "PREFECT_HOME",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
)


class Started(Value):
    process: Process
    starter: Process
    shared_memory: str


class Children:
    def __init__(self, home: Path, shared_memory: str) -> None:
        self._home = home.absolute()
        self._shared_memory = shared_memory

    def start(
        self,
        identity: Path,
        command: Sequence[str],
        log: Path,
        *,
        fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=fds,
                start_new_session=True,
                # A worker's run has a temporary working directory, which a service outlives.
                cwd=self._home,
                env={**self._environment(), **(variables or {})},
            )
        try:
            started = Started(
                process=Process.of(child.pid), starter=Process.of(), shared_memory=self._shared_memory
            )
            identity.write_text(started.model_dump_json())
        except BaseException:
            child.kill()  # No one could find it later.
            raise
        return child

    def _environment(self) -> dict[str, str]:
        # `PREFECT__` variables tie a process to the run that a worker started, and a child is not that run.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT__")}
        # These services are on loopback, and our own clients send no key.
        for name in ("GREENROOM_API_KEY", "VLLM_API_KEY"):
            inherited.pop(name, None)
        for name in filter(inherited.get, _PATH_VARIABLES):
            inherited[name] = str(Path(inherited[name]).expanduser().absolute())
        return inherited | {"GREENROOM_HOME": str(self._home), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def read_started(identity: Path) -> Started | None:
    with suppress(FileNotFoundError, ValueError):
        return Started.model_validate_json(identity.read_bytes())
    return None


def child_ended(what: str, status: int, lines: Sequence[str]) -> GreenroomError:
    if status == -signal.SIGKILL:
        how = "was killed by SIGKILL, as happens when memory runs out"
    else:
        how = f"was ended by signal {-status}" if status < 0 else f"ended with exit status {status}"
    return ended(f"{what} {how}.", status, lines)
