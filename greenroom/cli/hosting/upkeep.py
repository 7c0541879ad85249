"""What `up` does until it is stopped: it runs a worker, and starts that or Prefect's server again if it ends."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

import psutil

from greenroom.blocks.platform import own_environment, settings_or_last_seen
from greenroom.cli.hosting import embedded
from greenroom.cli.hosting.deployments import queue_to_poll
from greenroom.errors import describe
from greenroom.flows.runtime.lost_runs import close_orphans, reconcile
from greenroom.storage.registry.registry import Registry
from greenroom.system.digests import key_of
from greenroom.system.home import home, make_folder
from greenroom.system.processes import Process
from greenroom.targets.logs import rotate_logs

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 1
_CHECKS_BETWEEN_ROTATIONS = 10
_LONGEST_DELAY = 60
# One that has run for this long is not in a loop.
_STEADY_SECONDS = 60
_GRACE_SECONDS = 30


def worker_log() -> Path:
    return make_folder(home() / "logs") / "worker.log"


class Worker:
    """In a session of its own: Ctrl-C reaches only us, and we stop the worker before its server."""

    def __init__(self, pool: str, *, verbose: bool) -> None:
        # Prefect puts it on each run, so the runs of this home's worker can be told from all others.
        self.name = f"greenroom-{key_of(socket.gethostname(), str(home()))[:12]}"
        self.pool, self._verbose = pool, verbose
        self._process: Process | None = None

    def __enter__(self) -> Self:
        """One is left if `up` was killed. It is stopped, since it may have another server's address."""
        with suppress(FileNotFoundError, ValueError):
            self._process = Process.model_validate_json(_identity_file().read_bytes())
        if self._process and self._process.is_alive():
            self._stop()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self, queue: str | None) -> None:
        environment = {
            "PREFECT_WORKER_QUERY_SECONDS": "1",
            **own_environment(),
            "GREENROOM_HOME": str(home()),
        }
        environment.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)
        arguments = [self.pool, self.name, *filter(None, [queue])]
        with worker_log().open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.cli.hosting.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr if self._verbose else log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                env=environment,
            )
        self._process = Process.of(self._child.pid)
        _identity_file().write_text(self._process.model_dump_json())

    def is_running(self) -> bool:
        return bool(self._process and self._process.is_alive() and not self._process.is_stopped())

    def stop_worker(self) -> None:
        if self._process:
            self._process.stop_group(_GRACE_SECONDS)

    def _stop(self) -> None:
        """Its flow runs get the signal too, and the time to clean up after themselves."""
        self.stop_worker()
        for run in self._flow_runs():
            run.stop_group(_GRACE_SECONDS)
            run.wait(_GRACE_SECONDS)

    def _flow_runs(self) -> list[Process]:
        """By their environment, since they outlive a worker that is killed. Each leads a process group."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                variables = process.environ()
                is_ours = variables.get("PREFECT__WORKER_NAME") == self.name
                if is_ours and "PREFECT__FLOW_RUN_ID" in variables and os.getpgid(process.pid) == process.pid:
                    found.append(Process.of(process.pid))
        return found


def _identity_file() -> Path:
    return make_folder(embedded.prefect_home()) / "worker.json"


@dataclass
class _Part:
    name: str
    is_running: Callable[[], bool]
    start: Callable[[], None]
    delay: float = 0
    started: float = field(default_factory=time.monotonic)

    def restart_if_ended(self) -> None:
        age = time.monotonic() - self.started
        if self.is_running() or age < self.delay:
            return
        logger.warning("%s has ended, and is being started again.", self.name)
        try:
            self.start()
        except Exception as error:  # The gateway must go on, whatever becomes of the rest.
            logger.warning("That failed, and will be tried again: %s", describe(error))
        self.delay = 0 if age > self.delay + _STEADY_SECONDS else min(2 * self.delay + 1, _LONGEST_DELAY)
        self.started = time.monotonic()


def start_worker(worker: Worker, registry: Registry) -> None:
    """First it closes the runs that the one before has left."""
    worker.stop_worker()
    reconcile(registry, settings_or_last_seen(registry))
    close_orphans(worker.pool, worker.name)
    worker.start(queue_to_poll(worker.pool))


def keep_up(server: embedded.Address | None, worker: Worker, registry: Registry) -> NoReturn:
    """`server` is None where it is the user's."""

    def is_server_running() -> bool:
        return server is None or (server.process.is_alive() and not server.process.is_stopped())

    def restart_server() -> None:
        nonlocal server
        server = server and embedded.restart(server)

    parts = [
        _Part(f"Prefect's server (see {embedded.server_log()})", is_server_running, restart_server),
        _Part(f"The worker (see {worker_log()})", worker.is_running, lambda: start_worker(worker, registry)),
    ]
    while True:
        for _ in range(_CHECKS_BETWEEN_ROTATIONS):
            time.sleep(_SECONDS_BETWEEN_CHECKS)
            for part in parts:
                part.restart_if_ended()
        rotate_logs(home())
