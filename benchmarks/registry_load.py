"""What reading a large registry costs, and what it costs the chats beside it.

    .venv/bin/python -m benchmarks.registry_load

SQLite holds 10,000 copies of a record that went through the whole pipeline, and 10 votes arrive each second.
"""

import itertools
import os
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

from benchmarks.processes import cost_of
from greenroom.storage.registry import tables
from greenroom.storage.registry.registry import Registry, columns_of
from tests.stored.record import HOMES
from tests.support.gateway import HELLO, gateway_process
from tests.support.scripted_service import ScriptedService

RECORDS = 10_000


def filled(home: Path) -> Registry:
    with closing(sqlite3.connect(home / "registry.db")) as database:
        database.executescript((HOMES / "0.1.0" / "registry.sql").read_text())
    registry = Registry.open()
    model = registry.get("team-chat_v1").moved_to("inactive", by="a benchmark", why="to fill")
    rows = [
        {"id": name, "slug": "org-model", "version": version}
        | columns_of(model.changed(submission_id=name, service_name=name, flow_run_id=None))
        for version in range(1, RECORDS + 1)
        for name in [f"org-model_v{version}"]
    ]
    with registry.database.writing() as connection:
        connection.execute(tables.submissions.insert(), rows)
    return registry


def beside_traffic(url: str, model: str, work: Callable[[], object]) -> str:
    def post_steadily(path: str, body: Callable[[], object]) -> list[float]:
        times = []
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            while not done.wait(0.1):
                times.append(client.post(path, json=body()).raise_for_status().elapsed.total_seconds())
        return times

    done, rivals = threading.Event(), itertools.cycle(range(2, 100))
    with ThreadPoolExecutor() as pool:
        chats = pool.submit(post_steadily, f"/models/{model}/chat", lambda: HELLO)
        votes = pool.submit(
            post_steadily,
            "/battles",
            lambda: [{"winner": "org-model_v1", "loser": f"org-model_v{next(rivals)}"}],
        )
        try:
            outcome = work()
        finally:
            done.set()
    times = chats.result()
    return (
        f"{outcome!s:18} chats: median {statistics.median(times):.3f} s, slowest {max(times):.2f} s; "
        f"slowest vote {max(votes.result()):.2f} s"
    )


def download(url: str) -> str:
    answer = httpx.get(f"{url}/leaderboard.csv", timeout=300, trust_env=False).raise_for_status()
    assert len(answer.text.splitlines()) > RECORDS
    return f"{answer.elapsed.total_seconds():6.1f} s"


def main(home: Path) -> None:
    service = ScriptedService(filled(home), "org/chat", "Hello to you.", best_of=1)
    greenroom = partial(cost_of, sys.executable, "-m", "greenroom")
    with gateway_process() as (_, url):
        httpx.get(f"{url}/health", timeout=60, trust_env=False)
        for name, work in {
            "nothing": lambda: time.sleep(3) or "",
            "list": partial(greenroom, "list"),
            "list --json": partial(greenroom, "list", "--json"),
            "/leaderboard.csv": partial(download, url),
        }.items():
            print(f"{name:18}{beside_traffic(url, service.id, work)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GREENROOM_HOME"] = folder
        main(Path(folder))
