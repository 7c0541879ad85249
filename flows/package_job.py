"""The package job: the process that holds weights. A target starts it with the path of its spec."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow
from prefect.runtime import task_run

from greenroom.flows.runtime.retries import retried_task
from greenroom.packaging import cache
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import scratch_folder
from greenroom.packaging.spec import JobSpec
from greenroom.quantization.profiles import Damage
from greenroom.settings import Settings
from greenroom.stages import Stage
from greenroom.store.artifact import weights_prefix
from greenroom.store.factory import open_store
from greenroom.store.manifest import Manifest, StoredFile, upload_checked, write_manifest
from greenroom.targets import job_output

logger = logging.getLogger("greenroom.flows.package_job")


@flow(name="package-job")
def package_job(spec: JobSpec) -> None:
    """Download to shared memory, quantize, measure the damage, and upload."""
    recipe, store, steps = spec.recipe, open_store(spec.settings), _Steps()
    room = recipe.source_bytes + recipe.estimated_bytes
    with scratch_folder(spec.owner, room, spec.settings.target.shared_memory) as scratch:
        source, built = scratch / "source", scratch / "built"
        with steps.timing("download"):
            digests = {
                name: steps.counted("download", download(recipe, name, source)) for name in recipe.files.all
            }
        if recipe.unhashed:
            recipe = recipe.with_digests(digests)
            cache.remember_digests(recipe, store)
        with store.lock(recipe.weights_key):
            if cache.stored_weights(recipe, store) and not spec.refresh:
                logger.info("The store has these weights already")
                return
            damage, results = None, [source / name for name in recipe.files.shards + recipe.files.layout]
            if recipe.profile != "none":
                with steps.timing("quantize"):
                    quantize(recipe, spec.settings, source, built)
                with steps.timing("damage"):
                    damage = measure(spec.settings, source, built)
                results = sorted(built.iterdir())
            prefix = weights_prefix(recipe.weights_key)
            with steps.timing("upload"):
                files = {
                    path.name: steps.counted("upload", upload(spec.settings, path, prefix))
                    for path in results
                }
            manifest = Manifest(
                weights_key=recipe.weights_key,
                profile=recipe.profile,
                damage=damage,
                files=files,
                steps=steps.done,
            )
            write_manifest(store, prefix, manifest)


@retried_task("download", task_run_name="download {name}")
def download(recipe: Recipe, name: str, folder: Path) -> tuple[str, int]:
    return recipe.source.download(name, folder), task_run.run_count


@retried_task("quantize")
def quantize(recipe: Recipe, settings: Settings, source: Path, built: Path) -> None:
    from greenroom.devices import choose_device
    from greenroom.quantization.quantize import quantize_folder

    quantize_folder(source, built, recipe.profile, choose_device(settings.target.device))


@retried_task("damage")
def measure(settings: Settings, source: Path, built: Path) -> Damage:
    from greenroom.devices import choose_device
    from greenroom.quantization.damage import measure_damage

    return measure_damage(source, built, choose_device(settings.target.device))


@retried_task("upload", task_run_name="upload {path.name}")
def upload(settings: Settings, path: Path, prefix: str) -> tuple[StoredFile, int]:
    return upload_checked(open_store(settings), path, prefix), task_run.run_count


class _Steps:
    def __init__(self) -> None:
        self.done: tuple[Stage, ...] = ()
        self._attempts: dict[str, int] = {}

    def counted(self, name, result):  # type: ignore[no-untyped-def]
        self._attempts[name] = max(self._attempts.get(name, 1), result[1])
        return result[0]

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        seconds = round(time.monotonic() - start, 2)
        self.done += (Stage(name=name, seconds=seconds, attempts=self._attempts.get(name, 1)),)


def main(spec_file: str) -> int:
    spec = JobSpec.model_validate_json(Path(spec_file).read_bytes())
    job_output.send_logs()
    try:
        with get_client(sync_client=True) as client:
            run = client.read_flow_run(spec.flow_run_id)
        run_flow(package_job, flow_run=run, parameters={"spec": spec})
    except Exception as error:
        job_output.send_error(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
