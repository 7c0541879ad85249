"""The wait for a verdict: the README's command in an empty home, a broken model, and new commits under `up`.

    .venv/bin/python -m benchmarks.pipeline [readme] [broken] [up] [--beside COMMIT_OR_FOLDER] [--runs 3]

`broken` and `up` need --models, a folder in which fine-tunes are built unless they are there. Run the README's command
once before, so that its models are in the Hub cache. The sides take turns. Needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.processes import checkout_of
from tests.support.platform import Platform
from tests.support.requirements import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its replies seldom end, so they are the slowest to write.
BROKEN = "scrambled"


@contextmanager
def empty_home(checkout: Path):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Platform(folder, PYTHONPATH=str(checkout))) as platform,
    ):
        yield platform


def watch_memory(platform: Platform, command: subprocess.Popen, peak: dict[str, int]) -> None:
    """Resident memory summed over all processes, which counts shared libraries once in each, plus /dev/shm."""
    while command.poll() is None:
        total = 0
        with suppress(psutil.Error, OSError):
            total += sum(process.memory_info().rss for process in platform.processes())
            total += sum(file.stat().st_size for file in Path("/dev/shm").glob("greenroom-*/**/*"))
        peak["bytes"] = max(peak["bytes"], total)
        time.sleep(2)


def submit(platform: Platform, title: str, model: str) -> float:
    peak, began = {"bytes": 0}, time.monotonic()
    command = platform.start("submit", model, "--json")
    threading.Thread(target=watch_memory, args=(platform, command, peak), daemon=True).start()
    stdout, stderr = command.communicate()
    seconds = time.monotonic() - began
    assert stdout, stderr
    print_run(f"{title}, {peak['bytes'] / 1e9:.1f} GB", json.loads(stdout), seconds)
    return seconds


def print_run(title: str, record: dict, seconds: float) -> None:
    stages = {stage["name"]: stage["seconds"] for stage in record["stages"]}
    outside = seconds - sum(stages.values())
    replies = record["family_friendly_samples"] or (record.get("health") or {}).get("replies")
    print(f"{title}: {record['verdict']} in {seconds:.0f} s, from {replies} replies")
    spent = ", ".join(f"{name} {each:.0f}" for name, each in stages.items())
    print(f"  {spent}; outside them {outside:.1f} s, or {outside / seconds:.1%}", flush=True)
    if record["verdict"] != "ship":
        print(" ", *record["reasons"], flush=True)


def quick_commands(platform: Platform) -> None:
    for verb in ("--help", "list"):
        times = []
        for _ in range(15):
            began = time.monotonic()
            platform.run(verb)
            times.append(time.monotonic() - began)
        print(f"greenroom {verb}: {statistics.median(times):.2f} s")


def readme(checkouts: dict[str, Path], runs: int) -> None:
    seconds = {name: [] for name in checkouts}
    for run in range(runs):
        for name, checkout in checkouts.items():
            with empty_home(checkout) as platform:
                seconds[name].append(submit(platform, name, MODEL))
                if checkout == ROOT and not run:
                    quick_commands(platform)
    for name, each in seconds.items():
        print(f"{name}: a mean of {statistics.fmean(each):.0f} s")


def under_up(fine_tunes: list[Path]) -> None:
    """From the scheduling of each run to its verdict. The first is promoted, and the others meet it."""
    with empty_home(ROOT) as platform:
        assert platform.start("up", "--port", 0, "--gateway-port", 0, "--json").stdout.readline()
        registry = platform.registry()
        for model in (MODEL, *fine_tunes):
            submission_id = platform.json("submit", model, "--no-wait")["submission_id"]
            began = time.monotonic()
            while not ((record := registry.get(submission_id)).verdict or record.error):
                time.sleep(0.5)
            seconds = time.monotonic() - began
            print_run(Path(model).name, platform.json("show", submission_id), seconds)
            platform.run("promote" if model == MODEL else "teardown", submission_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["readme"])
    parser.add_argument("--beside")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--models", type=Path)
    arguments = parser.parse_args()

    def built(name: str) -> Path:
        from benchmarks.broken_models import build

        return build(name, arguments.models.absolute())

    with ExitStack() as stack:
        checkouts = {"this": ROOT}
        if arguments.beside:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            checkouts[arguments.beside] = checkout_of(arguments.beside, folder)
        if "readme" in arguments.parts:
            readme(checkouts, arguments.runs)
    if "broken" in arguments.parts:
        with empty_home(ROOT) as platform:
            submit(platform, BROKEN, str(built(BROKEN)))
    if "up" in arguments.parts:
        under_up([built("tuned")])


if __name__ == "__main__":
    main()
