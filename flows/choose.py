"""The best of several checkpoints and settings:  preflight, race, and submit for the winner alone."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from prefect import flow, task

from greenroom.blocks.platform import load_settings
from greenroom.errors import BadInputError, TransientError
from greenroom.evaluation.judging.process import sharing_worker
from greenroom.flows import tasks
from greenroom.flows.package import package_recipe
from greenroom.flows.runtime import flow_runs, reports
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.retries import ON_OUTAGE, UNCACHED
from greenroom.flows.runtime.slots import Slot
from greenroom.flows.submit import submit
from greenroom.formats.profiles import Damage, Profile
from greenroom.packaging.recipe import Recipe
from greenroom.pipeline.choosing.candidates import check_candidates, list_candidates, resumed
from greenroom.pipeline.choosing.table import name_of, public_choice
from greenroom.pipeline.choosing.trials import Trials
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.cache import built_artifact, trim
from greenroom.pipeline.lifecycle.measures import with_stored_files
from greenroom.settings import Settings
from greenroom.storage.artifacts.artifact import Artifact
from greenroom.storage.records.record import Record
from greenroom.storage.registry.choices import Candidate, Choice, runs_of_choices, save_choice
from greenroom.submission.formatter import Formatter
from greenroom.submission.gates import Gates
from greenroom.submission.generation import GenerationParams
from greenroom.submission.submission import Submission

if TYPE_CHECKING:
    from greenroom.pipeline.preflight.check import Plan

logger = logging.getLogger(__name__)


@flow(flow_run_name="choose")
def choose(
    models: list[str],
    vary: dict[str, list[Any]] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    profile: Profile = "s0",
    display_name: str | None = None,
    developer_uid: str | None = None,
    generation_params: GenerationParams = GenerationParams(),
    formatter: Literal["plain", "chatml", "vicuna"] | Formatter | None = None,
    reward_model: str | None = None,
    gates: Gates = Gates(),
    checks: list[dict[str, Any]] | str | None = None,
    data: str | None = None,
    tags: list[str] | None = None,
    refresh: bool = False,
) -> dict[str, Any]:
    """Race checkpoints and settings against each other, and submit the winner.

    Args:
        models: Hub ids (ORG/NAME), Hub URLs, or folders on the worker's machine.
        vary: The values to try for each key, as {"generation_params.temperature": [0.7, 1.0]}.
        revision: A branch, tag or commit. Empty: the head of main.
        subfolder: The model's folder inside each repo, or a pattern such as checkpoint-*.
        profile: How to quantize the weights.
        display_name: A name for the winner. Empty: its submission's id.
        developer_uid: Whose model it is. Empty: the repo's owner.
        generation_params: How the service samples its replies.
        formatter: A preset, or templates for the prompt. Empty: the model's own chat template.
        reward_model: The sequence classifier that picks among candidate replies. Empty: the default.
        gates: Bounds that a candidate must keep.
        checks: Checks that a candidate must pass besides the platform's: a list, or a file on the worker's machine.
        data: A file of conversations on the worker's machine, to measure on. Empty: the platform's.
        tags: Words to find the winner by.
        refresh: Build the weights again even if the store has them.
    """
    shared = {
        "revision": revision,
        "subfolder": subfolder,
        "profile": profile,
        "display_name": display_name,
        "developer_uid": developer_uid,
        "generation_params": generation_params.model_dump(mode="json"),
        "formatter": formatter.model_dump() if isinstance(formatter, Formatter) else formatter,
        "reward_model": reward_model,
        "gates": gates,
        "checks": checks,
        "data": data,
        "tags": tags,
    }
    registry = open_registry()
    settings = load_settings(registry).resolved()
    settings = settings.model_copy(update={"evaluation": with_stored_files(settings.evaluation)})
    with logging_to_run():
        candidates = list_candidates(models, vary or {}, shared)
        recipes = check_candidates(candidates, settings, partial(preflight, settings=settings))
        choice = resumed(registry, candidates, settings)
        _take_over(choice)
        with runs.choosing(registry, choice.id, str(flow_runs.current().id)), sharing_worker():
            try:
                data = _race(choice, settings, recipes, refresh)
                winner = _submit(choice, choice.winner, data) if choice.winner else None
                choice.is_finished = bool(winner) or all(c.outcome == "broken" for c in choice.candidates)
            finally:
                save_choice(registry, choice)
                reports.show_choice(choice)
        trim(registry)
    if not winner and (failed := [each for each in choice.candidates if each.outcome == "failed"]):
        raise TransientError(f"{name_of(failed[0], choice)} could not be measured. {failed[0].why}")
    return public_choice(choice, winner)


@task(task_run_name="preflight", retries=2, **ON_OUTAGE, **UNCACHED)
def preflight(submission: Submission, settings: Settings) -> "Plan":
    return tasks.checked(submission, settings, will_serve=True)


def _take_over(choice: Choice) -> None:
    if (earlier := runs_of_choices(open_registry()).get(choice.id)) and not runs.is_dead(earlier):
        raise BadInputError(f"The same choice is under way, as {choice.id}. Wait for it to end.")
    if earlier and earlier.flow_run_id and earlier.flow_run_id != str(flow_runs.current().id):
        flow_runs.mark_crashed(UUID(earlier.flow_run_id), "The run was killed.")  # Frees its slot.
    choice.flow_run_id = str(flow_runs.current().id)
    save_choice(open_registry(), choice)


def _race(choice: Choice, settings: Settings, recipes: dict[str, Recipe], refresh: bool) -> str | None:
    """Returns the data on which the winner is to be judged, if that is not its own."""

    def build(candidate: Candidate) -> tuple[Artifact, Damage | None]:
        # With the data that it would be submitted with, so that the winner's damage is not measured again.
        submission = candidate.submission.model_copy(
            update={"data": trials.split.judging or candidate.submission.data}
        )
        uri, recipe, _ = package_recipe(None, recipes[candidate.work_key], submission, settings, refresh)
        return built_artifact(settings, recipe, uri)

    registry = open_registry()
    with Slot() as slot, Trials(registry, settings, choice, build) as trials:
        while step := trials.next_step():
            save_choice(registry, choice)
            slot.take_for_new_service()
            trial.with_options(task_run_name=step.kind)(partial(trials.take, step))
        return trials.split.judging


@task(retries=0, **UNCACHED)
def trial(take: Callable[[], None]) -> None:
    """It is handed a function, since Prefect would copy a parameter that holds the choice."""
    take()


def _submit(choice: Choice, winner: Candidate, data: str | None) -> Record:
    logger.info("Submitting %s", name_of(winner, choice))
    registry = open_registry()
    save_choice(registry, choice)
    parameters = winner.submission.model_dump(mode="json", exclude_none=True) | (
        {"data": data} if data else {}
    )
    state = submit(**parameters, return_state=True)
    record = registry.of_flow_run(str(state.state_details.flow_run_id))
    choice.submission_id = record.submission_id if record else None
    state.result()  # Raises what it failed of.
    assert record
    return record
