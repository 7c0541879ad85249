"""The package stage from a throttled stand-in Hub, beside each of its steps alone.

    .venv/bin/python -m benchmarks.package [--megabytes-per-second N]

The stage is timed as Prefect records it, from before the job's process starts until the artifact is whole.
"""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.hub import StandInHub, files_of

REPO, SHARDS = "benchmarks/sharded", 12


@contextmanager
def timing(seconds: dict[str, float], name: str):
    start = time.monotonic()
    yield
    seconds[name] = time.monotonic() - start


def steps_alone(work: Path) -> dict[str, float]:
    import torch

    from greenroom.models.hub.repo import pin
    from greenroom.quantization.damage import measure_damage
    from greenroom.quantization.quantize import quantize_folder
    from greenroom.storage.artifacts.artifact import upload_checked
    from greenroom.storage.artifacts.folder import FolderStore

    seconds, source, cpu = {}, pin(REPO), torch.device("cpu")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        original, built = Path(scratch, "source"), Path(scratch, "built")
        with timing(seconds, "download"):
            for name in source.files:
                source.download(name, original)
        with timing(seconds, "quantize and damage"):
            quantize_folder(original, built, "s0", cpu)
            measure_damage(original, built, cpu)
        with timing(seconds, "upload"):
            for path in built.iterdir():
                upload_checked(FolderStore(work / "other-store"), path, "weights")
    return seconds


def whole_stage() -> float:
    import httpx

    from greenroom.cli.hosting.connection import prefect_api

    with prefect_api() as api_url:
        from greenroom.flows.package import package

        package(REPO)
        query = {"task_runs": {"name": {"any_": ["package"]}, "state": {"type": {"any_": ["COMPLETED"]}}}}
        while not (runs := httpx.post(f"{api_url}/task_runs/filter", json=query).json()):
            time.sleep(0.5)  # Task runs reach the server in the background.
        return runs[0]["total_run_time"]


def main(megabytes_per_second: float, work: Path, hub: StandInHub) -> None:
    # The Hub client reads its address when it is imported, so every import that leads to it comes later.
    os.environ.update(
        HF_ENDPOINT=hub.url, HF_HUB_DISABLE_PROGRESS_BARS="1", GREENROOM_HOME=str(work / "home")
    )
    from benchmarks.checkpoints import Size, make_checkpoint, weight_bytes
    from greenroom.serving.spec import DEFAULT_REWARD_MODEL
    from greenroom.settings.evaluation import DEFAULT_JUDGE
    from tests.support.tiny_models import make_classifier

    classifier = files_of(make_classifier(work / "classifier"))
    for repo in (DEFAULT_JUDGE, DEFAULT_REWARD_MODEL):  # Preflight reads their configs.
        hub.push(repo, classifier)
    model = make_checkpoint(
        work / "model", Size(hidden=1024, inner=4096, blocks=2 * SHARDS, vocabulary=8192), 2
    )
    hub.push(REPO, files_of(model))
    hub.bytes_per_second = megabytes_per_second * 1e6
    print(f"{weight_bytes(model) / 1e6:.0f} MB in {SHARDS} shards, at {megabytes_per_second:g} MB/s")
    alone = steps_alone(work)
    for name, seconds in alone.items():
        print(f"  {name + ' alone':28}{seconds:6.1f} s")
    stage = whole_stage()
    print(f"  {'one after another':28}{sum(alone.values()):6.1f} s")
    print(
        f"  {'the stage':28}{stage:6.1f} s, {stage / max(alone.values()):.2f} times its slowest step (target 1.3)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes-per-second", type=float, default=20)
    with tempfile.TemporaryDirectory() as folder, StandInHub() as stand_in:
        main(parser.parse_args().megabytes_per_second, Path(folder), stand_in)
