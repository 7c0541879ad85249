"""`submit`, `resubmit` and `check`: the pipeline, here or on a worker, and its preflight alone."""

import importlib
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from greenroom.cli import options
from greenroom.cli.console import STATUS_OF_VERDICT, error_in, json_option, print_json, print_text
from greenroom.cli.hosting.connection import prefect_api, standing_url, use_hub_token
from greenroom.cli.progress import showing_progress
from greenroom.cli.summary import print_summary
from greenroom.errors import BadInputError, DeadlineError, GreenroomError, TransientError
from greenroom.formats.units import format_bytes
from greenroom.models.hub.repo import pin
from greenroom.models.hub.session import without_waiting
from greenroom.pipeline.lifecycle.measures import with_stored_files
from greenroom.pipeline.public_record import public_record
from greenroom.settings import Settings
from greenroom.storage.records.record import Findings, Record
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.submission.names import split_location
from greenroom.submission.submission import Submission
from greenroom.system.processes import interrupt_once
from greenroom.system.users import current_user
from greenroom.system.waiting import within

logger = logging.getLogger(__name__)

_SECONDS_TO_FIND_THE_MODEL = 2


@dataclass(frozen=True)
class _RunOptions:
    refresh: bool
    no_wait: bool
    verbose: bool
    as_json: bool


@click.command("submit")
@click.argument("model", required=False)
@options.file_option
@options.settings_options
@options.run_options
@json_option
def submit_command(refresh: bool, no_wait: bool, verbose: bool, as_json: bool, **described: Any) -> int:
    """Check, quantize, deploy and measure MODEL, a Hub id, a Hub URL or a folder, and give a verdict."""
    with options.typed_submission(**described) as typed:
        submission = Submission.from_typed(typed)
    return _run_pipeline(submission, _RunOptions(refresh, no_wait, verbose, as_json))


@click.command("resubmit")
@click.argument("submission_id", metavar="ID")
@options.settings_options
@options.run_options
@json_option
def resubmit_command(
    submission_id: str, refresh: bool, no_wait: bool, verbose: bool, as_json: bool, **changes: Any
) -> int:
    """Submit ID's commit again with the same settings, but for those given here."""
    record = Registry.open(create=False).get(submission_id)
    record.refuse_blend("submit again")
    earlier = record.submission.model_dump(mode="json", exclude_none=True)
    if record.findings and record.findings.commit:
        earlier["revision"] = record.findings.commit
    with suppress(ValueError):  # What a new URL names takes the place of the earlier revision and subfolder.
        earlier |= split_location(str(options.overridden(earlier, **changes)["model_repo"]))
    typed = options.overridden(earlier, **changes)
    return _run_pipeline(Submission.from_typed(typed), _RunOptions(refresh, no_wait, verbose, as_json))


@click.command("check")
@click.argument("model", required=False)
@options.file_option
@options.settings_options
@json_option
def check_command(as_json: bool, **described: Any) -> None:
    """Check MODEL and its settings from its config, tokenizer and headers. Nothing is stored."""
    with options.typed_submission(**described) as typed:
        submission = Submission.from_typed(typed)
    registry = Registry.open(create=False)
    seen = last_seen(registry)
    use_hub_token(seen)

    from greenroom.pipeline.preflight.check import check_submission

    plan = check_submission(submission, seen.settings)
    record = registry.draft(submission, seen.settings, by=current_user()).changed(findings=plan.findings)
    if as_json:
        for warning in plan.findings.warnings:
            print_text(f"warning: {warning}", err=True)
        print_json(public_record(record))
    else:
        print_summary(record)
        print_text(f"It can be submitted. {_in_words(plan.findings)}")


def _in_words(findings: Findings) -> str:
    estimate = findings.estimate
    assert estimate
    return (
        f"It will download {format_bytes(findings.source_bytes)}, need {format_bytes(estimate.packaging_bytes)} of "
        f"shared memory or disk for packaging, store about {format_bytes(estimate.artifact_bytes)}, "
        f"and be served in about {format_bytes(estimate.serving_bytes)} of memory beside the engine's own."
    )


def _run_pipeline(submission: Submission, flags: _RunOptions) -> int:
    """Prints the outcome, and returns the exit status."""
    if flags.no_wait and not standing_url():
        raise BadInputError(options.NO_WORKER)
    interrupt_once()
    with ExitStack() as stack:
        if not flags.verbose:
            stack.enter_context(showing_progress())
        submission = with_stored_files(submission)
        # Bad input is refused while Prefect starts, unless only Prefect knows the current blocks or token.
        seen = last_seen(Registry.open(create=False))
        is_checked_early = not standing_url() and not seen.has_hub_token

        if is_checked_early:
            _refuse_a_wrong_name(submission)

        def prepare() -> None:
            if is_checked_early:
                _refuse_bad_input(submission, seen.settings)
                importlib.import_module("greenroom.flows.submit")

        stack.enter_context(prefect_api(verbose=flags.verbose, meanwhile=prepare))
        if not is_checked_early:
            _refuse_bad_input(submission, _current_settings())
        parameters = submission.model_dump(mode="json", exclude_none=True) | {"refresh": flags.refresh}
        record, error = (_schedule(submission, parameters), None) if flags.no_wait else _run(parameters)
    if flags.as_json:
        print_json(public_record(record))
    else:
        print_summary(record, show_error=False)
    if error:
        raise error
    return STATUS_OF_VERDICT[record.decision.verdict] if record.decision else 0


def _refuse_a_wrong_name(submission: Submission) -> None:
    """The commonest mistake starts nothing. A Hub that is slow or down is left to the whole check."""
    with suppress(TransientError, DeadlineError), without_waiting():
        find = partial(pin, submission.model_repo, submission.revision, submission.subfolder)
        within(_SECONDS_TO_FIND_THE_MODEL, "the model's files", find)


def _refuse_bad_input(submission: Submission, settings: Settings) -> None:
    """A typing mistake costs no version number. An outage is left to the flow, which retries."""
    logger.info("Checking %s", submission.repo_id)
    from greenroom.pipeline.preflight.check import check_submission

    try:
        check_submission(submission, settings)
    except TransientError as error:
        logger.warning("%s", error)


def _current_settings() -> Settings:
    from greenroom.blocks.platform import load_settings

    return load_settings(Registry.open())


def _run(parameters: dict[str, Any]) -> tuple[Record, GreenroomError | None]:
    from greenroom.cli.hosting.cancellation import obeying_cancel
    from greenroom.flows.submit import submit

    with obeying_cancel(Registry.open()):
        state = submit(**parameters, return_state=True)
    error = error_in(state.result(raise_on_failure=False))
    record = Registry.open().of_flow_run(str(state.state_details.flow_run_id))
    if record is None:
        raise error or GreenroomError(f"The run ended as {state.name}: {state.message}")
    return record, error


def _schedule(submission: Submission, parameters: dict[str, Any]) -> Record:
    from greenroom.flows.runtime.registration import schedule_submission

    if record := schedule_submission(submission, parameters, by=current_user()):
        return record
    raise BadInputError(options.NO_WORKER)
