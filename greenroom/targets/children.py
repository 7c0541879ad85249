"""The processes that the local target starts.

Each is in a session of its own, so that a signal meant for a run never reaches a service. A folder
for each owner holds the identity of each process, for whoever must end it later.

A service reads what strangers send, and an engine runs on a stranger's weights, so each gets only the secrets
that it uses.
"""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from greenroom.errors import GreenroomError
from greenroom.formats.schema import FrozenModel
from greenroom.system.processes import Process
from greenroom.targets.base import ended

Kind = Literal["job", "service", "engine"]

_GRACE_SECONDS = 10
# Each may hold a path relative to where the user was.
_PATHS = ("HF_HOME", "HF_HUB_CACHE", "PREFECT_HOME", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
_SECRET_NAME = re.compile(
    r"^(AWS|PREFECT|GREENROOM)_|^(KUBECONFIG|PGPASSFILE)$|SECRET|PASSWORD|PASSWD|CREDENTIAL"
    r"|(^|_)(\w*TOKEN|(API)?KEYS?|AUTH|PASS|PAT|DSN)(_|$)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_USED = {
    # It downloads, uploads and reports. `PREFECT__` would tie it to its starter's run.
    "job": re.compile(r"(HF|HUGGING_FACE|AWS)_.*|PREFECT_[^_].*|.*_(PROXY|proxy)"),
    # It may have to fetch its reward model, for which it is handed the Hub's token apart.
    "service": re.compile(r"GREENROOM_REWARD_KEY|.*_(PROXY|proxy)"),
    "engine": re.compile(r"(?!)"),
}


class Started(FrozenModel):
    process: Process
    starter: Process
    shared_memory: str


class Children:
    def __init__(self, home: Path, shared_memory: str) -> None:
        self._home = home.absolute()
        self._shared_memory = shared_memory

    def start(
        self,
        kind: Kind,
        identity: Path,
        command: Sequence[str],
        log: Path,
        *,
        fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
        secret: str = "",
    ) -> subprocess.Popen[bytes]:
        """`secret` is its standard input: what is in a process's environment stays readable for its whole life."""
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=fds,
                start_new_session=True,
                # A worker's run has a temporary working directory, which a service outlives.
                cwd=self._home,
                env={**environment_of(kind, self._home), **(variables or {})},
            )
        try:
            started = Started(
                process=Process.of(child.pid), starter=Process.of(), shared_memory=self._shared_memory
            )
            identity.write_text(started.model_dump_json())
            assert child.stdin
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(secret.encode())
        except BaseException:
            child.kill()  # No one could find it later.
            raise
        return child

    def stop(self, process: Process) -> None:
        process.stop_group(_GRACE_SECONDS)
        # vLLM's workers would keep their GPUs.
        process.kill_survivors(self._home)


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


def environment_of(kind: Kind, home: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _USED[kind].fullmatch(name) or not (_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }
    for name in filter(inherited.get, _PATHS):
        inherited[name] = str(Path(inherited[name]).expanduser().absolute())
    return inherited | {"GREENROOM_HOME": str(home), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
