"""The time and peak memory of a whole process, and an earlier commit to run beside this one."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.requirements import ROOT

THREADS = len(os.sched_getaffinity(0))
# A process starts from its parent's peak memory, so a small one stands between us and what is measured.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - start, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: float
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:6.1f} s  {self.peak_bytes / 1e9:.2f} GB"


def cost_of(*command) -> Cost:
    environment = {"OMP_NUM_THREADS": str(THREADS), "DO_NOT_TRACK": "1", **os.environ}
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(launch, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return Cost(*map(float, result.stdout.split()))


def checkout_of(name: str, folder: Path) -> Path:
    """`name` is a commit, or a checkout already."""
    if Path(name).is_dir():
        return Path(name).resolve()
    archive = subprocess.run(["git", "archive", name], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "greenroom"], check=True)
    return folder
