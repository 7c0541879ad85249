"""The Prefect server of one home. All commands share it, and it ends when the last of them does.

Each user holds a shared lock, which the system drops however the user ends. The server stops once it can
have that lock to itself. A second lock keeps new users out while the server starts or stops.

A server that a command has started has neither UI nor schedules. `up` replaces it with one that has, and that
also listens on its port, so the command goes on.
"""

import fcntl
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.formats.schema import FrozenModel
from greenroom.serving.server import bind
from greenroom.system.home import home, make_folder
from greenroom.system.processes import Process
from greenroom.system.waiting import polling
from greenroom.targets.logs import read_log, rotate_if_large

logger = logging.getLogger(__name__)

SERVER_ADDRESS = "server.json"
# The file keeps its name, since a process of an earlier release may share the home.
START_STOP_LOCK = "door"  # The file's name, which a running server of an earlier version locks too.

_BACKLOG = 1024
_START_SECONDS = 300
_STOP_SECONDS = 20


class Address(FrozenModel):
    """A Prefect API, which is there for as long as the process is."""

    api_url: str
    process: Process
    # Of the embedded server. The first is that of `api_url`, and the others are of the servers before it.
    ports: tuple[int, ...] = ()
    has_ui: bool = False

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


def server_log() -> Path:
    return prefect_home() / "server.log"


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
def embedded_server(
    ui_port: int | None = None, meanwhile: Callable[[str], None] = lambda api_url: None
) -> Iterator[str]:
    """Yields the API's URL. With `ui_port`, the server has its UI there, and runs the schedules.

    `meanwhile` is called while it starts. If that raises, nothing waits for the server, which ends by itself.
    """
    is_ready = False
    try:
        with ExitStack() as use:
            with locked(START_STOP_LOCK, fcntl.LOCK_EX):
                use.enter_context(locked("users", fcntl.LOCK_SH))
                server = _server_with(ui_port)
            meanwhile(server.api_url)
            if not server.has_ui:
                _await_health(server)
            is_ready = True
            yield server.api_url
    finally:
        if is_ready and (last := Address.read(SERVER_ADDRESS)) and is_unused():
            last.process.wait(_STOP_SECONDS)


def _server_with(ui_port: int | None) -> Address:
    """One without UI may still be starting."""
    server = Address.read(SERVER_ADDRESS)
    if ui_port is None:
        if server is None:
            server = _launch((0,), has_ui=False)
            server.write(SERVER_ADDRESS)
        return server
    if server is None:
        return _start((ui_port,), has_ui=True)
    return server if server.has_ui and ui_port in (0, server.ports[0]) else _replace(server, ui_port)


def restart(server: Address) -> Address:
    """After its death, on the same ports. The caller is one of its users."""
    with locked(START_STOP_LOCK, fcntl.LOCK_EX):
        server.process.stop_group(_STOP_SECONDS)
        # A command that came first has started one on another port.
        if other := Address.read(SERVER_ADDRESS):
            return _replace(other, *server.ports)
        return _start(server.ports, has_ui=server.has_ui)


def _replace(earlier: Address, *ports: int) -> Address:
    """The two overlap, so that the earlier one's users are never refused."""
    if not earlier.has_ui:
        _await_health(earlier)  # Or both would migrate the database.
    server = _start(tuple(dict.fromkeys((*ports, *earlier.ports))), has_ui=True, shared=earlier.ports)
    earlier.process.stop_group(_STOP_SECONDS)
    return server


def _listener(port: int, *, is_shared: bool) -> socket.socket:
    if is_shared:
        # The server listens on it once it is ready. Until then, all connections go to the earlier one.
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind(("127.0.0.1", port))
        return listener
    listener = bind("127.0.0.1", port)
    # Only now, so that a port which another home's server has is refused.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # While the server starts again, its clients wait and do not fail.
    listener.listen(_BACKLOG)
    return listener


def _start(ports: tuple[int, ...], *, has_ui: bool, shared: tuple[int, ...] = ()) -> Address:
    server = _launch(ports, has_ui=has_ui, shared=shared)
    try:
        _await_health(server)
    except BaseException:
        server.process.stop_group(_STOP_SECONDS)
        raise
    server.write(SERVER_ADDRESS)
    return server


def _launch(ports: tuple[int, ...], *, has_ui: bool, shared: tuple[int, ...] = ()) -> Address:
    logger.info("Starting Prefect")
    rotate_if_large(server_log())
    with ExitStack() as stack, server_log().open("ab") as output:
        listeners = [stack.enter_context(_listener(port, is_shared=port in shared)) for port in ports]
        ports = tuple(listener.getsockname()[1] for listener in listeners)
        descriptors = [listener.fileno() for listener in listeners]
        api_url = f"http://127.0.0.1:{ports[0]}/api"
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "greenroom.cli.hosting.server", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
            env=_server_environment(api_url, is_full=has_ui),
        )
    return Address(api_url=api_url, process=Process.of(child.pid), ports=ports, has_ui=has_ui)


def _await_health(server: Address) -> None:
    import httpx

    log = server_log()
    try:
        with httpx.Client(trust_env=False, verify=False, timeout=2) as client:
            for _ in polling(_START_SECONDS, f"Prefect's server to start (see {log})"):
                with suppress(httpx.TransportError):
                    if client.get(f"{server.api_url}/health").is_success:
                        return
                if not server.process.is_alive():
                    last_line = (read_log(log).splitlines() or [""])[-1]
                    raise GreenroomError(f"Prefect's server did not start: {last_line} (see {log}).")
    except DeadlineError:
        server.process.stop_group(_STOP_SECONDS)  # Or every later command would wait for it too.
        raise


def _server_environment(api_url: str, *, is_full: bool) -> dict[str, str]:
    origin = api_url.removesuffix("/api")
    defaults = {
        # By default any web page that the user has open could read blocks and start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{origin},{origin.replace('127.0.0.1', 'localhost')}",
        "PREFECT_SERVER_UI_ENABLED": str(is_full),
        "PREFECT_SERVER_UI_API_URL": api_url,
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect_home() / "ui"),
        # They are for the UI's catalog, and take seconds. A block that is saved registers its own type.
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(is_full),
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(is_full),
        # With no worker, scheduled runs would only pile up.
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": str(is_full),
        # Leases in memory would be forgotten at a restart, and a killed run's slot taken for ever.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_CONCURRENCY_MAXIMUM_CONCURRENCY_SLOT_WAIT_SECONDS": "2",
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "10",
        # Each turn of a loop takes 8 ms. These would turn every 5 to 15 s, and start no commit's or person's run.
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT30S",
        "PREFECT_SERVER_SERVICES_CLEANUP_RECONCILER_LOOP_SECONDS": "60",
        "PREFECT_SERVER_SERVICES_FOREMAN_LOOP_SECONDS": "60",
        "PREFECT_SERVER_SERVICES_LATE_RUNS_LOOP_SECONDS": "60",
        "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_LOOP_SECONDS": "60",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "30",
        # The UI lists the next 3 runs of each schedule, and not the 60 of the next hour.
        "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME": "PT3M",
    }
    return defaults | dict(os.environ) | {"PREFECT_API_URL": api_url}
