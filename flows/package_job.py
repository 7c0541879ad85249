"""The package job: the process that holds weights. A target starts it with the path of its spec."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow

from greenroom.blocks import HubBlock
from greenroom.flows.runtime.retries import retried_task
from greenroom.packaging.build import Build
from greenroom.packaging.recipe import JobSpec
from greenroom.packaging.transfers import Step
from greenroom.storage.artifacts.factory import open_store
from greenroom.system.processes import speed_up_imports
from greenroom.targets import logs


@flow(name="package-job")
def package_job(spec: JobSpec) -> None:
    """Download, quantize, measure the damage and upload, overlapped shard by shard."""
    # A pod does not inherit the environment of the run that started it.
    if token := HubBlock.saved_token():
        os.environ["HF_TOKEN"] = token.get_secret_value()
    store = open_store(spec.settings)
    Build(spec.recipe, store, spec.settings.target, _as_task, refresh=spec.refresh).run(spec.owner)


def _as_task(step: Step, subject: str, work: Callable[[], Any]) -> Any:
    """Each step on each file is a task run, with its own time and retries."""
    return retried_task(step, task_run_name=f"{step} {{subject}}")(_carry_out)(subject, work)


def _carry_out(subject: str, work: Callable[[], Any]) -> Any:
    return work()


def main(spec_file: str) -> int:
    speed_up_imports()
    spec = JobSpec.model_validate_json(Path(spec_file).read_bytes())
    logs.send_logs()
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
