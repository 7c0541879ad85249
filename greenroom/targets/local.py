"""The target as processes of this machine. A folder for each owner holds their specs and identities."""

import fcntl
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname
from uuid import UUID

import httpx

from greenroom.formats.schema import FrozenModel
from greenroom.packaging.recipe import JobSpec, Recipe
from greenroom.packaging.scratch import remove_scratch
from greenroom.serving.spec import ServiceSpec
from greenroom.settings.target import TargetSettings
from greenroom.storage.artifacts.store import Store
from greenroom.storage.artifacts.upkeep import fetch_artifact
from greenroom.system.home import make_folder
from greenroom.system.waiting import polling
from greenroom.targets import vllm
from greenroom.targets.base import OwnerResources, ReadyService, point_to_log
from greenroom.targets.children import Children, Kind, Started, child_ended, read_started
from greenroom.targets.logs import Receiver, end_of, read_log, text_since
from greenroom.targets.vllm import Footprint, VllmLaunch, plan_vllm

_MODULES = {"job": "greenroom.flows.package_job", "service": "greenroom.serving"}
_KINDS = ("job", "service", "engine")
_HEALTH_SECONDS = 5

Child = subprocess.Popen[bytes]


class LocalTarget:
    def __init__(self, settings: TargetSettings, home: Path, open_store: Callable[[], Store]) -> None:
        self._settings = settings
        self._owners = home / "run"
        self._logs = home / "logs"
        self._open_store = open_store
        self._children = Children(home, settings.shared_memory)

    def dry_run(self, job: JobSpec, spec: ServiceSpec, footprint: Footprint) -> None:
        plan_vllm(self._settings, footprint)

    def attachable_job(self, owner: str, recipe: Recipe) -> UUID | None:
        """Only its parent learns how a process ended. A new job resumes from the stored shards."""
        return None

    def run_job(self, spec: JobSpec) -> None:
        log, received = self._owners / spec.owner / "job.log", Receiver()
        self.remove(spec.owner)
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
            raise received.error or child_ended("The package job", job.returncode, received.other_lines)

    def deploy(self, owner: str, spec: ServiceSpec, footprint: Footprint) -> ReadyService:
        self.remove(owner)
        launch, children = plan_vllm(self._settings, footprint), {}
        keys: dict[str, str] = {}
        earlier = end_of(self._service_log(owner))
        try:
            spec = spec.model_copy(update={"model_path": self._folder_of(owner, spec.model_path)})
            if launch:
                # Any web page, and any user of the machine, can reach its port.
                keys["GREENROOM_ENGINE_KEY"] = key = secrets.token_hex(24)
                children["vLLM"], spec = self._start_vllm(owner, spec, launch, key)
            # We bind the port and hand it over, so that no one else can take it while the models load.
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", 0))
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                children["The service"] = self._start(
                    owner, "service", spec, self._service_log(owner), [listener.fileno()], keys
                )
            health = self._await_health(owner, url, children, earlier)
        except BaseException:
            self.remove(owner)
            raise
        return ReadyService(url, launch.gpu_counts if launch else health.json()["gpu_counts"])

    def has_spare_gpus(self, footprint: Footprint) -> bool:
        """Its services share their GPUs."""
        return False

    def has_room_for_profiler(self, footprint: Footprint) -> bool:
        """Its services share one machine, so load on a second one would slow the first."""
        return False

    def profiler(
        self, owner: str, spec: ServiceSpec, footprint: Footprint
    ) -> AbstractContextManager[ReadyService]:
        raise AssertionError("The local target never has room for a profiler.")

    def remove_profiler(self, owner: str) -> None:
        pass

    def remove(self, owner: str) -> None:
        with _turn_to_remove(self._owners / owner) as is_there:
            if not is_there:
                return
            for started in self._started(owner).values():
                self._children.stop(started.process)
                remove_scratch(owner, started.shared_memory)
            shutil.rmtree(self._owners / owner, ignore_errors=True)

    def list_resources(self) -> dict[str, OwnerResources]:
        found = {}
        for folder in self._owners.glob("*/"):
            if (started := self._started(folder.name)) or (folder / "model").exists():
                job = started.get("job")
                is_awaited = bool(job and job.starter.is_alive())
                found[folder.name] = OwnerResources(_is_running(started), has_awaited_job=is_awaited)
        return found

    def is_answering(self, owner: str, url: str) -> bool:
        # The port of one that has ended may be another's by now.
        if not _is_running(self._started(owner)):
            return False
        with suppress(httpx.HTTPError, OSError, ValueError):
            spec = ServiceSpec.model_validate_json((self._owners / owner / "service.json").read_bytes())
            with httpx.Client(trust_env=False, verify=False, timeout=_HEALTH_SECONDS) as client:
                return all(client.get(f"{each}/health").is_success for each in (url, spec.engine_url) if each)
        return False

    def service_log(self, owner: str) -> str:
        return read_log(self._service_log(owner))

    def _service_log(self, owner: str) -> Path:
        return make_folder(self._logs) / f"{owner}.log"

    def _folder_of(self, owner: str, uri: str) -> str:
        if uri.startswith("file:"):
            return url2pathname(urlsplit(uri).path)
        folder = make_folder(self._owners / owner / "model")
        fetch_artifact(self._open_store(), uri, folder)
        return str(folder)

    def _start(
        self,
        owner: str,
        kind: Kind,
        spec: FrozenModel,
        log: Path,
        fds: Sequence[int] = (),
        keys: dict[str, str] | None = None,
    ) -> Child:
        spec_file = make_folder(self._owners / owner) / f"{kind}.json"
        spec_file.write_text(spec.model_dump_json(indent=2))
        # -P keeps whatever is in the working directory from being imported.
        command = [sys.executable, "-P", "-m", _MODULES[kind], str(spec_file), *(f"--fd={fd}" for fd in fds)]
        token = _hub_token() if kind == "service" else ""
        command += ["--hub-token-on-stdin"] * bool(token)
        return self._children.start(
            kind, spec_file.with_suffix(".process"), command, log, fds=fds, variables=keys, secret=token
        )

    def _start_vllm(
        self, owner: str, spec: ServiceSpec, launch: VllmLaunch, key: str
    ) -> tuple[Child, ServiceSpec]:
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            port = vacant.getsockname()[1]
        identity = make_folder(self._owners / owner) / "engine.process"
        command = launch.command(spec.model_path, spec.model_name, port)
        log, variables = self._service_log(owner), launch.variables | {"VLLM_API_KEY": key}
        engine = self._children.start("engine", identity, command, log, variables=variables)
        before_it = {"engine_url": f"http://127.0.0.1:{port}", "max_requests": vllm.MAX_REQUESTS}
        return engine, spec.model_copy(update=before_it)

    def _await_health(self, owner: str, url: str, children: dict[str, Child], earlier: int) -> httpx.Response:
        awaited = f"the service of {owner} to be ready (target.deploy_deadline)"
        with httpx.Client(base_url=url, trust_env=False, timeout=2) as client:
            for _ in polling(self._settings.deploy_deadline, awaited, every=0.2):
                for name, child in children.items():
                    if (status := child.poll()) is not None:
                        lines = text_since(self._service_log(owner), earlier).splitlines()
                        raise point_to_log(child_ended(name, status, lines), owner)
                with suppress(httpx.HTTPError):
                    health = client.get("/health").raise_for_status()
                    break
        return health

    def _started(self, owner: str) -> dict[str, Started]:
        found = {kind: read_started(self._owners / owner / f"{kind}.process") for kind in _KINDS}
        return {kind: started for kind, started in found.items() if started}


def _is_running(started: dict[str, Started]) -> bool:
    processes = [each.process for kind, each in started.items() if kind != "job"]
    return "service" in started and all(each.is_alive() and not each.is_stopped() for each in processes)


def _hub_token() -> str:
    return os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN", "")


@contextmanager
def _turn_to_remove(folder: Path) -> Iterator[bool]:
    """Yields whether it is still there. Else a retirement could delete the folder of the activation after it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        with suppress(OSError):  # Some network file systems lock no folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        is_there = False
        with suppress(FileNotFoundError):
            is_there = os.path.samestat(os.fstat(descriptor), folder.stat())
        yield is_there
    finally:
        os.close(descriptor)
