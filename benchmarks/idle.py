"""What an idle `up` costs in a day: CPU, flow runs, and room in Prefect's database.

    .venv/bin/python -m benchmarks.idle [--minutes 10] [--beside COMMIT_OR_FOLDER]

Each `up` runs in a terminal, watches a repo of a stand-in Hub, and keeps a tiny champion live. Every schedule comes
round a whole number of times in 10 minutes, so give a multiple of that. Needs Linux.
"""

import argparse
import os
import pty
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.processes import checkout_of
from tests.support.hub import StandInHub, files_of
from tests.support.platform import SMALL_BUDGETS, Platform
from tests.support.requirements import ROOT
from tests.support.tiny_models import make_chat_model, make_classifier, make_lenient_judge

REPO = "team/model"
SETTLING_SECONDS = 60
# By a word of the command. What the worker starts, and whatever else there is, counts with the worker.
PARTS = {"greenroom up": "up", "hosting.server": "Prefect's server", "service.json": "the champion's service"}
WORKER = "the worker and its runs"


def start_in_a_terminal(platform: Platform) -> None:
    def discard() -> None:
        with suppress(OSError):
            while os.read(screen, 4096):
                pass

    screen, terminal = pty.openpty()
    threading.Thread(target=discard, daemon=True).start()
    up = platform.start("up", "--port", 0, "--gateway-port", 0, "--json", stderr=terminal)
    assert up.stdout.readline(), "`up` did not start"


def make_champion(platform: Platform, judge: Path, reward: Path) -> None:
    evaluation = SMALL_BUDGETS | {"judge": str(judge)}
    platform.configure(evaluation=evaluation, target={"shared_memory": str(platform.shared_memory)})
    settings = [f"reward_model={reward}", "generation_params.max_output_tokens=8"]
    # Random weights fail this gate, which earlier commits do not have.
    if "health" in Path(platform.environment["PYTHONPATH"], "greenroom/submission/gates.py").read_text():
        settings.append("gates.health=false")
    platform.run("watch", "add", REPO, *(word for each in settings for word in ("--set", each)))
    while not (judged := [record for record in platform.json("list") if record["verdict"]]):
        time.sleep(10)
    platform.run("promote", judged[0]["submission_id"], "--force")


def totals(platform: Platform) -> Counter:
    """A process's seconds include those of its children that have ended."""
    found = Counter()
    for process in platform.processes():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            part = next((part for word, part in PARTS.items() if word in command), WORKER)
            found[part] += sum(process.cpu_times()[:4])
    database = platform.home / "prefect" / "prefect.db"
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        [found["bytes"]] = connection.execute("SELECT sum(pgsize - unused) FROM dbstat").fetchone()
        [found["runs"]] = connection.execute("SELECT count(start_time) FROM flow_run").fetchone()
    return found


def report(name: str, before: Counter, after: Counter, seconds: float) -> None:
    daily = {key: (after[key] - before[key]) * 86400 / seconds for key in after}
    parts = [*PARTS.values(), WORKER]
    print(f"{name}, a day:")
    print(f"  CPU-hours                 {sum(daily[part] for part in parts) / 3600:7.2f}   target 0.5")
    for part in parts:
        print(f"    {part:24}{daily[part] / 3600:7.2f}")
    print(f"  flow runs                 {daily['runs']:7.0f}")
    print(f"  Prefect's database, MB    {daily['bytes'] / 1e6:7.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument(
        "--beside", metavar="COMMIT_OR_FOLDER", help="another Greenroom, to run at the same time"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        folder, hub = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(StandInHub()),
        )
        hub.push(REPO, files_of(make_chat_model(folder / "model")))
        judge, reward = make_lenient_judge(folder / "judge"), make_classifier(folder / "reward")
        checkouts, platforms = {"this checkout": ROOT}, {}
        if options.beside:
            (folder / "other").mkdir()
            checkouts[options.beside] = checkout_of(options.beside, folder / "other")
        for number, (name, checkout) in enumerate(checkouts.items()):
            platform = Platform(
                folder / str(number), HF_ENDPOINT=hub.url, PYTHONPATH=str(checkout), TERM="xterm"
            )
            platforms[name] = stack.enter_context(closing(platform))
            start_in_a_terminal(platform)
            make_champion(platform, judge, reward)
        time.sleep(SETTLING_SECONDS)
        print(f"Idle for {options.minutes:g} minutes, in {folder}", flush=True)
        before = {name: totals(platform) for name, platform in platforms.items()}
        time.sleep(seconds := options.minutes * 60)
        for name, platform in platforms.items():
            report(name, before[name], totals(platform), seconds)


if __name__ == "__main__":
    main()
