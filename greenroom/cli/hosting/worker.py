"""The process worker that `up` runs."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from greenroom.home import home, make_folder
from greenroom.processes import Process

_GRACE_SECONDS = 30


def worker_log() -> Path:
    return make_folder(home() / "logs") / "worker.log"


@contextmanager
def running_worker(pool: str, *, verbose: bool) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own: Ctrl-C reaches only us, and we stop the worker before its server."""
    _stop_earlier_worker()
    environment = {"PREFECT_WORKER_QUERY_SECONDS": "1", **os.environ, "GREENROOM_HOME": str(home())}
    environment.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)
    with worker_log().open("wb") as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "prefect", "--no-prompt", "worker", "start", "--pool", pool],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if verbose else log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=environment,
        )
    process = Process.of(worker.pid)
    try:
        _identity_file().write_text(process.model_dump_json())
        yield worker
    finally:
        _stop(process)


def _stop(worker: Process) -> None:
    """Its flow runs get the signal too, and the time to clean up after themselves."""
    flow_runs = []
    with suppress(psutil.Error):
        if worker.is_alive():
            flow_runs = [Process.of(child.pid) for child in psutil.Process(worker.pid).children()]
    worker.stop_group(_GRACE_SECONDS)
    for run in flow_runs:
        run.stop_group(_GRACE_SECONDS)
        run.wait(_GRACE_SECONDS)


def _stop_earlier_worker() -> None:
    """One is left if `up` was killed."""
    with suppress(FileNotFoundError, ValueError):
        _stop(Process.model_validate_json(_identity_file().read_bytes()))


def _identity_file() -> Path:
    return make_folder(home() / "prefect") / "worker.json"
