"""Many submissions at once, with seeded kills and Hub errors, and what must be true after them."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import httpx
import psutil

from greenroom.storage.records.stages import STAGES

_REPOS = ("soak/one", "soak/two")
# What an attempt that met a fault may say of itself.
_TRUE_CAUSES = ("killed", "SIGKILL", "429", "504")


@dataclass(frozen=True)
class Attempt:
    name: str
    repo: str
    revision: str
    hub_error: int | None
    hub_error_times: int
    # The run, or the job, service or judge that it has at that time.
    victim: str | None
    kill_stage: str
    kill_delay: float


def with_other_weights(model_files, number):
    weights = model_files["model.safetensors"]
    return model_files | {"model.safetensors": weights[:-2] + bytes([number]) + weights[-1:]}


def plan(hub, model_files, count, seed):
    """Few repos and few weights, so that attempts compete for versions and for artifacts."""
    chance = random.Random(seed)
    commits = [
        (repo, hub.push(repo, with_other_weights(model_files, 100 + number)))
        for number in range(max(2, count // 4))
        for repo in [_REPOS[number % len(_REPOS)]]
    ]
    return [
        Attempt(
            f"attempt {number}",
            *chance.choice(commits),
            hub_error=chance.choice([None, None, 429, 504]),
            hub_error_times=chance.choice([1, 1, 2, 4]),
            victim=chance.choice([None, None, None, "run", "run", "child"]),
            kill_stage=chance.choice(STAGES[:-1]),
            kill_delay=chance.choice([0, chance.uniform(0, 4)]),
        )
        for number in range(count)
    ]


def soak(platform, hub, attempts, flags, at_once):
    """Returns how many submissions ended in each status and verdict."""
    with ThreadPoolExecutor(at_once) as pool:
        statuses = list(pool.map(lambda attempt: _carry_out(platform, hub, attempt, flags), attempts))
    hub.heal()
    platform.reap()

    records = [record for record in platform.registry().records() if record.submission.repo_id in _REPOS]
    by_name = {record.submission.display_name: record for record in records}
    assert sorted(by_name) == sorted(attempt.name for attempt in attempts)
    assert len({record.submission_id for record in records}) == len(attempts)
    for attempt, status in zip(attempts, statuses, strict=True):
        _check_record(attempt, status, by_name[attempt.name])
    assert platform.strays() == []
    return Counter((record.status, record.verdict) for record in records)


def _carry_out(platform, hub, attempt, flags):
    if attempt.hub_error:
        weights = f"{attempt.repo}/resolve/{attempt.revision}/.*safetensors"
        hub.fail(weights, attempt.hub_error, times=attempt.hub_error_times, only_downloads=True)
    settings = ["--revision", attempt.revision, "--set", f"display_name={attempt.name}", *flags]
    command = platform.start("submit", attempt.repo, *settings)
    if attempt.victim and _has_reached_its_stage(platform.registry(), attempt, command):
        time.sleep(attempt.kill_delay)
        _kill(attempt.victim, command)
    _, stderr = command.communicate(timeout=900)
    assert "Traceback" not in stderr, f"{attempt}\n{stderr}"
    return command.returncode


def _has_reached_its_stage(registry, attempt, command):
    while command.poll() is None:
        for record in registry.busy():
            if record.submission.display_name == attempt.name and record.stage(attempt.kill_stage):
                return True
        time.sleep(0.1)
    return False


def _kill(victim, command):
    with suppress(ProcessLookupError, psutil.Error):
        if victim == "run":
            os.killpg(command.pid, signal.SIGKILL)
        elif children := psutil.Process(command.pid).children():
            max(children, key=psutil.Process.create_time).kill()


def _check_record(attempt, exit_status, record):
    told = f"{attempt} gave {exit_status}, and is {record.status}: {record.error} {record.decision}"
    assert record.status != "pending" and not record.runs, told
    if record.status == "failed":
        assert exit_status in (1, -signal.SIGKILL), told
        assert any(cause in record.error for cause in _TRUE_CAUSES), told
    elif attempt.victim:
        assert exit_status in (
            -signal.SIGKILL,
            {"ship": 0, "reject": 3, "inconclusive": 4}[record.verdict],
        ), told
    else:
        assert (exit_status, record.verdict) == (0, "ship"), told
    if record.status == "deployed":
        assert httpx.get(f"{record.service_url}/health", trust_env=False).is_success, told
