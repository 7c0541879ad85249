"""The whole pipeline:  preflight, package, deploy, stress, score, profile, verdict.

A gate that rejects spares the stages after it.
"""

from contextlib import nullcontext
from typing import Any, Literal

from prefect import Flow, flow
from prefect.client.schemas.objects import State
from prefect.deployments import run_deployment
from prefect.states import Completed

from greenroom.evaluation.judging.process import sharing_worker
from greenroom.flows.package import package_submission
from greenroom.flows.profile import profile as profile_flow
from greenroom.flows.runtime import flow_runs, reports
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.flow_runs import our_deployment
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.registration import register
from greenroom.flows.runtime.slots import Slot
from greenroom.flows.runtime.tracking import await_measures, track_run
from greenroom.flows.score import score as score_flow
from greenroom.flows.tasks import deploy, preflight, stress, verdict
from greenroom.formats.profiles import Profile
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.measures import preloading_judges
from greenroom.pipeline.lifecycle.verdict import is_rejected, needs_scoring
from greenroom.pipeline.public_record import public_record
from greenroom.storage.records.record import Record, RunKind
from greenroom.submission.formatter import Formatter
from greenroom.submission.gates import Gates
from greenroom.submission.generation import GenerationParams
from greenroom.submission.submission import Submission


@flow(flow_run_name="submit {model_repo}")
def submit(
    model_repo: str,
    revision: str | None = None,
    subfolder: str | None = None,
    profile: Profile = "s0",
    display_name: str | None = None,
    developer_uid: str | None = None,
    generation_params: GenerationParams = GenerationParams(),
    formatter: Literal["plain", "chatml", "vicuna"] | Formatter | None = None,
    reward_model: str | None = None,
    gates: Gates = Gates(),
    refresh: bool = False,
    announced: bool = False,
    checks: list[dict[str, Any]] | str | None = None,
    data: str | None = None,
    tags: list[str] | None = None,
) -> dict[str, Any] | State[Any]:
    """Check, quantize, deploy and measure a model, and say whether it can ship.

    Args:
        model_repo: A Hub id (ORG/NAME), a Hub URL, or a folder on the worker's machine.
        revision: A branch, tag or commit. Empty: the head of main.
        subfolder: The model's folder inside the repo.
        profile: How to quantize the weights.
        display_name: A name for people. Empty: the submission's id.
        developer_uid: Whose model it is. Empty: the repo's owner.
        generation_params: How the service samples its replies.
        formatter: A preset, or templates for the prompt. Empty: the model's own chat template.
        reward_model: The sequence classifier that picks among candidate replies. Empty: the default.
        gates: Bounds that the submission must keep in order to ship.
        refresh: Build the weights again even if the store has them.
        announced: Set by the trigger on new commits, which brings its watch's settings. Leave it off.
        checks: Checks that it must pass besides the platform's: a list, or a file on the worker's machine.
        data: A file of conversations on the worker's machine, to measure it on. Empty: the platform's.
        tags: Words to find it by.
    """
    submission = Submission.from_typed(
        {
            "model_repo": model_repo,
            "revision": revision,
            "subfolder": subfolder,
            "profile": profile,
            "display_name": display_name,
            "developer_uid": developer_uid,
            "generation_params": generation_params,
            "formatter": formatter,
            "reward_model": reward_model,
            "gates": gates,
            "checks": checks,
            "data": data,
            "tags": tags,
        }
    )
    # A worker's score is a run of its own, which borrows its judges from `up`, if that is there.
    with Slot() as slot, nullcontext() if flow_runs.has_worker() else sharing_worker():
        if isinstance(record := register(submission, slot, announced), str):
            return Completed(name="Skipped", message=record)
        submission_id = record.submission_id
        with track_run(submission_id, "submit") as record:
            reports.start_progress(record)
            recipe = preflight(submission_id, record.submission, record.settings)
            slot.take_for_new_service()
            with preloading_judges(open_registry(), _latest(record)):
                package_submission(_latest(record), recipe, refresh)  # Runs package_job on the target.
            if needs_scoring(_latest(record)):
                deploy(submission_id)
                stress(submission_id)
            slot.release()
            if needs_scoring(_latest(record)):
                _measure("score", score_flow, record)
            if not is_rejected(_latest(record)):
                _measure("profile", profile_flow, record)
    with logging_to_run(submission_id):
        await_measures(submission_id)
        verdict(submission_id)
    return public_record(_latest(record))


def _latest(record: Record) -> Record:
    return open_registry().get(record.submission_id)


def _measure(kind: RunKind, measure: Flow[..., Any], record: Record) -> None:
    """As a linked run where there is a worker, else as a subflow. If it fails, the service stays."""
    if not (flow_runs.has_worker() and _schedule(kind, record)):
        measure(record.submission_id, stop_at_reject=True, return_state=True)


def _schedule(kind: RunKind, record: Record) -> bool:
    """False if there is no such deployment, as when only `submit` has been deployed."""
    if (deployment := our_deployment(kind)) is None:
        return False
    scheduled = run_deployment(
        deployment.id,
        parameters={"submission_id": record.submission_id, "stop_at_reject": True},
        flow_run_name=f"{record.submission_id} {kind}",
        tags=flow_runs.tags_of(record),
        timeout=0,
    )
    runs.mark_scheduled(open_registry(), record.submission_id, kind, str(scheduled.id))  # type: ignore[union-attr]
    return True
