"""The target as processes of this machine.

Each is in a session of its own, so that a signal meant for a run never reaches a service. A folder
for each owner holds the specs, and the identity of each process for whoever must end it later.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx

from greenroom.errors import GreenroomError
from greenroom.home import make_folder
from greenroom.packaging.scratch import remove_scratch
from greenroom.packaging.spec import JobSpec
from greenroom.processes import Process
from greenroom.schema import Value
from greenroom.serving.spec import ServiceSpec
from greenroom.targets.base import Presence, Service
from greenroom.targets.job_output import Receiver
from greenroom.targets.settings import TargetSettings
from greenroom.waiting import polling

_MODULES = {"job": "greenroom.flows.package_job", "service": "greenroom.serving"}
_GRACE_SECONDS = 10
_LAST_LINES = 5


class _Started(Value):
    process: Process
    starter: Process
    shared_memory: str


class LocalTarget:
    def __init__(self, settings: TargetSettings, home: Path) -> None:
        self._settings = settings
        self._owners = home / "run"
        self._logs = home / "logs"

    def run_job(self, spec: JobSpec) -> None:
        log, received = self._owners / spec.owner / "job.log", Receiver()
        try:
            job = self._start(spec.owner, "job", spec, log)
            with log.open(errors="replace") as output:
                awaited = f"the package job of {spec.owner} (target.package_deadline)"
                for _ in polling(self._settings.package_deadline, awaited):
                    status = job.poll()
                    received.feed(output.read())
                    if status is not None:
                        break
        finally:
            self.remove(spec.owner)
        if job.returncode:
            raise received.error or _ended("The package job", job.returncode, received.other_lines)

    def deploy(self, owner: str, spec: ServiceSpec) -> Service:
        self.remove(owner)
        spec = spec.model_copy(update={"model_path": url2pathname(urlsplit(spec.model_path).path)})
        log = self._service_log(owner)
        earlier = len(self.service_log(owner))
        try:
            # We bind the port and hand it over, so that no one else can take it while the models load.
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", 0))
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                service = self._start(owner, "service", spec, log, listener.fileno())
            with httpx.Client(base_url=url, trust_env=False, timeout=2) as client:
                awaited = f"the service of {owner} to be ready (target.deploy_deadline)"
                for _ in polling(self._settings.deploy_deadline, awaited, every=0.2):
                    if (status := service.poll()) is not None:
                        raise _ended("The service", status, self.service_log(owner)[earlier:].splitlines())
                    if health := _health(client):
                        break
        except BaseException:
            self.remove(owner)
            raise
        return Service(url, health.json()["gpu_counts"] if health else {})

    def remove(self, owner: str) -> None:
        for kind in _MODULES:
            if started := self._started(owner, kind):
                started.process.stop_group(_GRACE_SECONDS)
                remove_scratch(owner, started.shared_memory)
        shutil.rmtree(self._owners / owner, ignore_errors=True)

    def survey(self) -> dict[str, Presence]:
        found = {}
        for folder in self._owners.glob("*/"):
            job, service = self._started(folder.name, "job"), self._started(folder.name, "service")
            if job or service:
                found[folder.name] = Presence(
                    has_service=bool(service and service.process.is_alive()),
                    has_awaited_job=bool(job and job.starter.is_alive()),
                )
        return found

    def service_log(self, owner: str) -> str:
        with suppress(FileNotFoundError):
            return self._service_log(owner).read_text(errors="replace")
        return ""

    def _service_log(self, owner: str) -> Path:
        return make_folder(self._logs) / f"{owner}.log"

    def _start(
        self, owner: str, kind: str, spec: Value, log: Path, port: int | None = None
    ) -> subprocess.Popen[bytes]:
        folder = make_folder(self._owners / owner)
        spec_file = folder / f"{kind}.json"
        spec_file.write_text(spec.model_dump_json(indent=2))
        options = [] if port is None else ["--fd", str(port)]
        with log.open("ab") as output:
            child = subprocess.Popen(
                # -P keeps whatever is in the working directory from being imported.
                [sys.executable, "-P", "-m", _MODULES[kind], str(spec_file), *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=() if port is None else (port,),
                start_new_session=True,
                env=_environment(),
            )
        try:
            started = _Started(
                process=Process.of(child.pid),
                starter=Process.of(),
                shared_memory=self._settings.shared_memory,
            )
            (folder / f"{kind}.process").write_text(started.model_dump_json())
        except BaseException:
            child.kill()  # No one could find it later.
            raise
        return child

    def _started(self, owner: str, kind: str) -> _Started | None:
        with suppress(FileNotFoundError, ValueError):
            return _Started.model_validate_json((self._owners / owner / f"{kind}.process").read_bytes())
        return None


def _environment() -> dict[str, str]:
    # `PREFECT__` variables tie a process to the run that a worker started, and a child is not that run.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT__")}
    # These services are on loopback, and our own clients send no key.
    inherited.pop("GREENROOM_API_KEY", None)
    return inherited | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def _health(client: httpx.Client) -> httpx.Response | None:
    with suppress(httpx.HTTPError):
        return client.get("/health").raise_for_status()
    return None


def _ended(what: str, status: int, lines: Sequence[str]) -> GreenroomError:
    if status == -signal.SIGKILL:
        how = "was killed by SIGKILL, as happens when memory runs out"
    else:
        how = f"was ended by signal {-status}" if status < 0 else f"ended with exit status {status}"
    last = "".join(f"\n  {line}" for line in lines[-_LAST_LINES:])
    return GreenroomError(f"{what} {how}." + (f" Its last lines:{last}" if last else ""))
