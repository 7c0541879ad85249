"""The Prefect server of one home. All commands share it, and it ends when the last of them does.

Each user holds a shared lock, which the system drops however the user ends. The server stops once it can
have that lock to itself. A second lock, the door, keeps arrivals apart from starts and stops.
"""

import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from greenroom.errors import GreenroomError
from greenroom.home import home, make_folder
from greenroom.processes import Process
from greenroom.schema import Value
from greenroom.serving.server import bind
from greenroom.waiting import polling

logger = logging.getLogger(__name__)

_START_SECONDS = 300
_STOP_SECONDS = 20


class Address(Value):
    """A Prefect API, which is there for as long as the process is."""

    api_url: str
    process: Process

    @classmethod
    def read(cls, name: str) -> "Address | None":
        with suppress(FileNotFoundError, ValueError):
            address = cls.model_validate_json((prefect_home() / name).read_bytes())
            return address if address.process.is_alive() else None
        return None

    def write(self, name: str) -> None:
        (make_folder(prefect_home()) / name).write_text(self.model_dump_json())


def prefect_home() -> Path:
    return home() / "prefect"


@contextmanager
def locked(name: str, mode: int) -> Iterator[bool]:
    """Yields whether the lock was taken, which is always so unless `mode` has LOCK_NB."""
    with (make_folder(prefect_home()) / f"{name}.lock").open("a") as file:
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            yield False
        else:
            yield True


def is_unused() -> bool:
    with locked("users", fcntl.LOCK_EX | fcntl.LOCK_NB) as is_alone:
        return is_alone


@contextmanager
def embedded_server(ui_port: int | None = None) -> Iterator[str]:
    """Yields the API's URL. With `ui_port`, the server is a new one, with its UI and its schedules."""
    server = None
    try:
        with ExitStack() as use:
            if ui_port is not None and (earlier := Address.read("server.json")):
                logger.info("Waiting for the Greenroom commands that are running to end")
                earlier.process.wait(float("inf"))
            with locked("door", fcntl.LOCK_EX):
                use.enter_context(locked("users", fcntl.LOCK_SH))
                server = Address.read("server.json") or _start(ui_port)
            yield server.api_url
    finally:
        if server and is_unused():
            server.process.wait(_STOP_SECONDS)


def _start(ui_port: int | None) -> Address:
    import httpx

    logger.info("Starting Prefect")
    log = prefect_home() / "server.log"
    with bind("127.0.0.1", ui_port or 0) as listener, log.open("wb") as output:
        api_url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "greenroom.cli.hosting.server", str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            env=_server_environment(api_url, is_full=ui_port is not None),
        )
    try:
        with httpx.Client(trust_env=False, timeout=2) as client:
            for _ in polling(_START_SECONDS, f"Prefect's server to start (see {log})"):
                if child.poll() is not None:
                    last_line = (log.read_text(errors="replace").splitlines() or [""])[-1]
                    raise GreenroomError(f"Prefect's server did not start: {last_line} (see {log}).")
                with suppress(httpx.TransportError):
                    if client.get(f"{api_url}/health").is_success:
                        break
        address = Address(api_url=api_url, process=Process.of(child.pid))
        address.write("server.json")
    except BaseException:
        child.kill()
        child.wait()
        raise
    return address


def _server_environment(api_url: str, *, is_full: bool) -> dict[str, str]:
    origin = api_url.removesuffix("/api")
    defaults = {
        # By default any web page that the user has open could read blocks and start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{origin},{origin.replace('127.0.0.1', 'localhost')}",
        "PREFECT_SERVER_UI_ENABLED": str(is_full),
        "PREFECT_SERVER_UI_API_URL": api_url,
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect_home() / "ui"),
        # With no worker, scheduled runs would only pile up.
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": str(is_full),
        # Leases in memory would be forgotten at a restart, and a killed run's slot taken for ever.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_CONCURRENCY_MAXIMUM_CONCURRENCY_SLOT_WAIT_SECONDS": "2",
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "10",
    }
    return defaults | dict(os.environ) | {"PREFECT_API_URL": api_url}
