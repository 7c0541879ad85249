"""A command uses the user's Prefect server, else the one that `up` has, else the embedded one.

Prefect reads its settings when it is imported, so a process imports it only inside `prefect_api`.
"""

import functools
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenroom.cli.hosting.embedded import SERVER_ADDRESS, Address, embedded_server, prefect_home
from greenroom.errors import GreenroomError
from greenroom.storage.registry.platform import LastSeen
from greenroom.system.clients import Supplier
from greenroom.system.home import make_folder

UP_ADDRESS = "up.json"


@functools.cache
def configured_url() -> str | None:
    """The server that Prefect's own settings name: in the environment, a profile or a project's files."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    if not _has_settings_files():
        return None
    # Another process asks, or this one would keep the settings from before `prefect_api` has set ours.
    ask = "from prefect.settings import get_current_settings as now; print(now().api.url or '')"
    environment = os.environ | {"DO_NOT_TRACK": "1"}
    answer = subprocess.run(
        [sys.executable, "-P", "-c", ask], capture_output=True, text=True, env=environment
    )
    return answer.stdout.strip() or None


def standing_url() -> str | None:
    """A server that is there without this command, and so may have a worker and automations."""
    return configured_url() or (up.api_url if (up := Address.read(UP_ADDRESS)) else None)


@contextmanager
def prefect_api(
    *, verbose: bool = False, ui_port: int | None = None, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Points this process and its children at the right server, and yields its API's URL.

    `meanwhile` is work that needs no server, and so is done while ours starts.
    """

    def point_at(api_url: str) -> None:
        os.environ["PREFECT_API_URL"] = api_url
        meanwhile()
        importlib.import_module("prefect.flows")

    url, own = standing_url(), Address.read(SERVER_ADDRESS)
    if not verbose:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{bypass},127.0.0.1" if bypass else "127.0.0.1"
    is_ours = url is None or (own is not None and own.api_url == url)
    if is_ours or not configured_url():
        os.environ.update(
            PREFECT_HOME=str(make_folder(prefect_home())),
            DO_NOT_TRACK="1",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
        )
    with embedded_server(ui_port, point_at) if is_ours else _reachable(str(url), point_at) as api_url:
        try:
            yield api_url
        finally:
            _flush()


@contextmanager
def block_supplier() -> Iterator[Supplier]:
    """For a command that runs no flow, and finds that its settings name a block of credentials."""
    with prefect_api():
        from greenroom.blocks.sections import block_client

        yield block_client


def run_soon(*flows: str) -> bool:
    """Start scheduled flows now, where a worker has them. Returns whether that could be done."""
    if not standing_url():
        return False
    with suppress(GreenroomError), prefect_api():
        from prefect.client.orchestration import get_client

        from greenroom.flows.runtime.flow_runs import our_deployment

        deployed = list(filter(None, map(our_deployment, flows)))
        with get_client(sync_client=True) as client:
            for deployment in deployed:
                client.create_flow_run_from_deployment(deployment.id)
        return len(deployed) == len(flows)
    return False


def use_hub_token(seen: LastSeen) -> None:
    """A secret is never in the registry, so where the block has one this starts Prefect."""
    if seen.has_hub_token:
        with prefect_api():
            from greenroom.blocks.platform import load_hub

            load_hub()


@contextmanager
def _reachable(url: str, point_at: Callable[[str], None]) -> Iterator[str]:
    point_at(url)
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise GreenroomError(
                f"Prefect's server at {url} does not answer ({error}). "
                "Start it, or unset PREFECT_API_URL to use an embedded one."
            )
    yield url


def _flush() -> None:
    """Logs and events are sent in the background, and must arrive before the server may stop."""
    if "prefect" in sys.modules:
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        # Each warns that it is "still processing items" if it has some left, and draining one drains both.
        for worker in (workers := (APILogWorker, EventsWorker)):
            logging.getLogger(worker.__name__).setLevel(logging.ERROR)
        for worker in workers:
            worker.drain_all(timeout=10)


def _has_settings_files() -> bool:
    """Only to spare most users the question, which takes Prefect 1.7 s to answer, in every command."""
    folder = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or folder / "profiles.toml"
    clues = {profiles: "API_URL", ".env": "API_URL", "prefect.toml": "url", "pyproject.toml": "[tool.prefect"}
    for path, clue in clues.items():
        with suppress(OSError):
            if clue in Path(path).read_text(errors="replace"):
                return True
    return False
