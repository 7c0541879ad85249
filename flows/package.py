"""The package stage, and the flow that runs it without deploying anything."""

import logging
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from prefect import flow, task
from prefect.cache_policies import CachePolicy
from prefect.exceptions import PrefectException

from greenroom.blocks.platform import load_settings
from greenroom.blocks.results import result_storage
from greenroom.evaluation.measures.damage import chats_in
from greenroom.flows import tasks
from greenroom.flows.package_job import package_job
from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import STAGE, logging_to_run
from greenroom.flows.runtime.retries import ON_OUTAGE, UNCACHED, error_of
from greenroom.flows.runtime.slots import Slot
from greenroom.formats.profiles import PROFILES, Profile
from greenroom.models.hub.mirror import keep_mirror
from greenroom.packaging import artifacts
from greenroom.packaging.recipe import JobSpec, Recipe
from greenroom.pipeline.lifecycle.cache import Cache, hold_artifact
from greenroom.pipeline.lifecycle.verdict import gates_for
from greenroom.quantization.chats import DamageText
from greenroom.settings import Settings
from greenroom.storage.artifacts.artifact import artifact_prefix
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.records.record import Record
from greenroom.submission.submission import Submission
from greenroom.system.digests import key_of
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)


@flow(flow_run_name="package {model_repo}")
def package(
    model_repo: str,
    revision: str | None = None,
    subfolder: str | None = None,
    profile: Profile = "s0",
    refresh: bool = False,
    data: str | None = None,
) -> str:
    """Download, quantize and store a model, so that its submission later finds the work done.

    Args:
        model_repo: A Hub id (ORG/NAME), a Hub URL, or a folder on the worker's machine.
        revision: A branch, tag or commit. Empty: the head of main.
        subfolder: The model's folder inside the repo.
        profile: How to quantize the weights.
        refresh: Build the weights again even if the store has them.
        data: A file of conversations on the worker's machine, to measure the damage on. Empty: the platform's.
    """
    typed = {"model_repo": model_repo, "revision": revision, "subfolder": subfolder, "profile": profile}
    submission = Submission.from_typed(typed | {"data": data})
    settings = load_settings(open_registry()).resolved()
    with logging_to_run(), Slot() as slot:
        recipe = tasks.preflight(None, submission, settings)
        slot.take()
        return package_recipe(None, recipe, submission, settings, refresh).uri


def package_submission(record: Record, recipe: Recipe, refresh: bool) -> None:
    registry = open_registry()
    uri, recipe, has_built = package_recipe(
        record.submission_id, recipe, record.submission, record.settings, refresh
    )
    hold_artifact(registry, record, recipe, uri)
    weights = artifacts.stored_weights(recipe, open_store(record.settings))
    steps = weights.steps if weights and has_built else ()

    def with_steps(latest: Record) -> Record:
        ended = latest.stage("package")
        assert ended
        attempts = max([ended.attempts, *(step.attempts for step in steps)])
        details = {"cached": not has_built, "steps": steps, "attempts": attempts}
        return latest.with_stage(ended.model_copy(update=details))

    registry.update(record.submission_id, with_steps)


class Packaged(NamedTuple):
    uri: str
    # With every digest known.
    recipe: Recipe
    has_built: bool


def package_recipe(
    submission_id: str | None, recipe: Recipe, submission: Submission, settings: Settings, refresh: bool
) -> Packaged:
    data = settings.evaluation.for_submission(submission).data
    text = (
        DamageText.from_data(chats_in(data))
        if data and PROFILES[recipe.profile].quantizes
        else DamageText.built_in()
    )
    bound = gates_for(submission, settings).max_damage_kl
    recipe = recipe.model_copy(update={"damage_text": text.name, "damage_bound": bound})
    if settings.hub.mirror_namespace and (copy := mirror(recipe, settings, return_state=True)).is_failed():
        logger.warning("The commit was not mirrored, and the run goes on. %s", error_of(copy))
    store, cache = open_store(settings), Cache(open_registry(), settings)
    recipe = artifacts.with_known_digests(recipe, store)
    cache.note_use(recipe)
    weights = artifacts.stored_weights(recipe, store)
    must_build = refresh or weights is None
    # A result that Prefect remembers is a miss once its artifact has been deleted.
    is_miss = (
        must_build or artifacts.lacks_damage(recipe, weights) or not artifacts.stored_artifact(recipe, store)
    )
    build = build_artifact.with_options(refresh_cache=is_miss)
    if shared := result_storage(settings.store):
        build = build.with_options(result_storage=shared)
    uri = build(submission_id, recipe, text, settings, refresh)
    recipe = artifacts.with_known_digests(recipe, store)
    if is_miss:
        cache.note_use(recipe)
    return Packaged(uri, recipe, must_build)


def _cache_key(context: object, parameters: dict[str, Any]) -> str:
    recipe: Recipe = parameters["recipe"]
    return f"greenroom-artifact-{key_of(recipe.work_key, parameters['settings'].store.location)}"


@task(
    name="package",
    task_run_name="package",
    retries=0,  # The job's own tasks are retried, each by itself.
    cache_policy=CachePolicy.from_cache_key_fn(_cache_key),
    persist_result=True,
    result_serializer="json",
    **STAGE,
)
def build_artifact(
    submission_id: str | None, recipe: Recipe, text: DamageText, settings: Settings, refresh: bool
) -> str:
    """Returns the artifact's URI."""
    store = open_store(settings)
    weights = artifacts.stored_weights(recipe, store)
    must_build = refresh or weights is None
    if must_build or artifacts.lacks_damage(recipe, weights):
        _run_job(submission_id or f"package-{flow_runs.current().id}", recipe, text, settings, refresh)
        recipe = artifacts.with_known_digests(recipe, store)
    if must_build or artifacts.stored_artifact(recipe, store) is None:
        assemble(recipe, settings)
    return store.uri(artifact_prefix(recipe.artifact_key))


def _run_job(owner: str, recipe: Recipe, text: DamageText, settings: Settings, refresh: bool) -> None:
    """`package_job`, as a subflow in a process or pod of its own."""
    target = open_target(settings)
    run_id = target.attachable_job(owner, recipe) or flow_runs.create_subflow_run(
        package_job, f"{owner} package"
    )
    spec = JobSpec(owner=owner, recipe=recipe, settings=settings, refresh=refresh, flow_run_id=run_id)
    try:
        with flow_runs.lending(run_id, text.chats) if text.is_private else nullcontext():
            target.run_job(spec)
    except BaseException:
        with suppress(PrefectException):
            flow_runs.mark_crashed(run_id, "The job was stopped.")
        raise


@task(task_run_name="mirror", retries=2, **ON_OUTAGE, **UNCACHED)
def mirror(recipe: Recipe, settings: Settings) -> None:
    for each in recipe.source_files:
        keep_mirror(each.source, settings.hub)


@task(task_run_name="assemble", retries=2, **ON_OUTAGE, **UNCACHED)
def assemble(recipe: Recipe, settings: Settings) -> None:
    artifacts.assemble(recipe, open_store(settings))
