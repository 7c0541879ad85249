"""Applying prefect.yaml, with the work pool, variables and block types that it needs."""

import subprocess
import sys
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.variables import Variable
from prefect.workers.process import ProcessWorker

import greenroom
from greenroom.blocks.platform import register_block_types
from greenroom.errors import GreenroomError

_POOL_VARIABLE = "greenroom_work_pool"
_DEFAULT_POOL = "greenroom"


def apply_deployments() -> tuple[str, str]:
    """Returns the work pool's name and type."""
    register_block_types()
    name = Variable.get(_POOL_VARIABLE)
    if not name:
        name = _DEFAULT_POOL
        Variable.set(_POOL_VARIABLE, name, overwrite=True, _sync=True)  # type: ignore[call-arg]
    with get_client(sync_client=True) as client:
        try:
            pool = client.read_work_pool(str(name))
        except ObjectNotFound:
            template = ProcessWorker.get_default_base_job_template()
            pool = client.create_work_pool(
                WorkPoolCreate(name=str(name), type="process", base_job_template=template)
            )
    file = _prefect_yaml()
    deploy = ["--no-prompt", "deploy", "--all", "--prefect-file", str(file)]
    command = [sys.executable, "-P", "-m", "prefect", *deploy]
    deployed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if deployed.returncode:
        last_lines = "\n".join((deployed.stdout + deployed.stderr).splitlines()[-5:])
        raise GreenroomError(f"`prefect deploy --all` failed on {file}:\n{last_lines}")
    return pool.name, pool.type


def _prefect_yaml() -> Path:
    """A wheel has it inside the package, and a checkout beside it."""
    package = Path(greenroom.__file__).parent
    return next(file for folder in (package, package.parent) if (file := folder / "prefect.yaml").exists())
