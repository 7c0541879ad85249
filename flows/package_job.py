"""The package job: the process that holds weights. A target starts it with the path of its spec.

Each step on each file is a task run, so a failed one is repeated alone. One thread downloads ahead of the
quantizer, and another uploads behind it.
"""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow

from greenroom.blocks import HubBlock
from greenroom.blocks.sections import block_client
from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.retries import ON_OUTAGE, UNCACHED
from greenroom.formats.profiles import OWN_TEXT
from greenroom.packaging.build import Build
from greenroom.packaging.recipe import JobSpec
from greenroom.packaging.scratch import SharedMemoryFullError
from greenroom.quantization.chats import DamageText
from greenroom.storage.artifacts.factory import open_store
from greenroom.system import clients
from greenroom.system.processes import speed_up_imports
from greenroom.targets import logs

logger = logging.getLogger(__name__)


@flow(name="package-job")
def package_job(spec: JobSpec) -> None:
    """Download, quantize, measure the damage and upload, overlapped shard by shard."""
    # A pod does not inherit the environment of the run that started it.
    if token := HubBlock.saved_token():
        os.environ["HF_TOKEN"] = token.get_secret_value()
    has_data = spec.recipe.damage_text.startswith(OWN_TEXT)
    text = DamageText(flow_runs.borrowed(spec.flow_run_id), is_private=True) if has_data else None
    make_weights(Build(spec, open_store(spec.settings), download, upload, text))


def make_weights(build: Build) -> None:
    with build.lock():
        if not build.is_stored():
            _in_memory_or_on_disk(_build_shards, build)
        build.publish()
    while build.lacks_damage():
        _in_memory_or_on_disk(_measure_stored_shards, build)
        build.publish_damage()


def _build_shards(build: Build, on_disk: bool) -> None:
    with build.missing_shards(on_disk=on_disk) as downloaded:
        for shard in downloaded:
            if build.quantizes:
                quantize(build, shard.name)
                if build.measures:
                    damage(build, shard.name)
            else:
                build.keep_unchanged(shard.name)
            build.upload_in_background(shard)


def _measure_stored_shards(build: Build, on_disk: bool) -> None:
    with build.stored_shards(on_disk=on_disk) as downloaded:
        for shard in downloaded:
            damage(build, shard.name)


def _in_memory_or_on_disk(work: Callable[[Build, bool], None], build: Build) -> None:
    try:
        work(build, False)
    except SharedMemoryFullError:
        work(build, True)


@task(task_run_name="download {file}", retries=2, **ON_OUTAGE, **UNCACHED)
def download(file: str, fetch: Callable[[], Any]) -> Any:
    return fetch()


@task(task_run_name="quantize {shard}", retries=2, **ON_OUTAGE, **UNCACHED)
def quantize(build: Build, shard: str) -> None:
    build.quantize(shard)


@task(task_run_name="damage {shard}", retries=2, **ON_OUTAGE, **UNCACHED)
def damage(build: Build, shard: str) -> None:
    build.measure_damage(shard)


@task(task_run_name="upload {file}", retries=2, **ON_OUTAGE, **UNCACHED)
def upload(file: str, send: Callable[[], None]) -> None:
    send()


def main(spec_file: str) -> int:
    speed_up_imports()
    spec = JobSpec.model_validate_json(Path(spec_file).read_bytes())
    logs.send_logs()
    clients.set_supplier(block_client)
    try:
        with get_client(sync_client=True) as client:
            run = client.read_flow_run(spec.flow_run_id)
        run_flow(package_job, flow_run=run, parameters={"spec": spec})
    except Exception as error:
        logs.send_error(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
