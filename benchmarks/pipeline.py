"""The README's command from an empty home: its time, its memory, and how fast `--help` and `list` answer.

    .venv/bin/python -m benchmarks.pipeline

Run the command once before, so that the reward model and the judge are in the Hub cache. Needs Linux.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support.platform import Platform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREENROOM = [str(Path(sys.executable).with_name("greenroom"))]


def watch_memory(platform: Platform, command: subprocess.Popen, peak: dict[str, int]) -> None:
    """Resident memory summed over all processes, which counts shared libraries once in each, plus /dev/shm."""
    while command.poll() is None:
        total = 0
        with suppress(psutil.Error, OSError):
            total += sum(process.memory_info().rss for process in platform.processes())
            total += sum(file.stat().st_size for file in Path("/dev/shm").glob("greenroom-*/**/*"))
        peak["bytes"] = max(peak["bytes"], total)
        time.sleep(0.5)


def submit(platform: Platform) -> None:
    peak, began, told = {"bytes": 0}, time.monotonic(), {}
    command = platform.start("submit", MODEL, "--json")
    threading.Thread(target=watch_memory, args=(platform, command, peak), daemon=True).start()
    for line in command.stderr:
        told.setdefault(line.strip(), time.monotonic() - began)
    record = json.load(command.stdout)
    command.wait()
    seconds = time.monotonic() - began

    stages = {stage["name"]: stage["seconds"] for stage in record["stages"]}
    before_prefect = told["Starting Prefect"]
    print(f"{record['submission_id']}: {record['verdict']}, from {record['family_friendly_samples']} replies")
    print(f"  whole command         {seconds:6.1f} s   target 180")
    print(f"  peak memory           {peak['bytes'] / 1e9:6.2f} GB  target 4")
    print(f"  first check           {before_prefect:6.1f} s")
    for name, spent in stages.items():
        print(f"  {name:22}{spent:6.1f} s")
    print(f"  Prefect (the rest)    {seconds - before_prefect - sum(stages.values()):6.1f} s")


def quick_commands(platform: Platform) -> None:
    for arguments in (["--help"], ["list"]):
        times = []
        for _ in range(15):
            began = time.monotonic()
            platform.run(*arguments)
            times.append(time.monotonic() - began)
        print(
            f"greenroom {arguments[0]:14}{statistics.median(times):6.2f} s   target 0.5, slowest {max(times):.2f}"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Platform(folder, GREENROOM)) as platform:
        submit(platform)
        quick_commands(platform)


if __name__ == "__main__":
    main()
