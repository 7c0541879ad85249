"""Running the submit flow from a command: here, or by handing it to a worker."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from greenroom.cli.console import print_json
from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.cli.interrupts import interrupt_once
from greenroom.cli.outcome import STATUS_OF_VERDICT, error_in
from greenroom.cli.progress import showing_progress
from greenroom.cli.summary import print_summary
from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.registry.platform import last_seen
from greenroom.registry.public import public_record
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.settings import Settings
from greenroom.submission.submission import Submission
from greenroom.users import current_user

logger = logging.getLogger(__name__)

_NO_WORKER = (
    "--no-wait needs a worker to hand the run to. Start one with `greenroom up`, or leave --no-wait out."
)


@dataclass(frozen=True)
class RunOptions:
    refresh: bool
    no_wait: bool
    verbose: bool
    as_json: bool


def run_pipeline(submission: Submission, options: RunOptions) -> int:
    """Prints the outcome, and returns the exit status."""
    if options.no_wait and not standing_url():
        raise BadInputError(_NO_WORKER)
    interrupt_once()
    with ExitStack() as stack:
        if not options.verbose:
            stack.enter_context(showing_progress())
        # Bad input is refused before Prefect starts, unless only Prefect knows the current blocks or token.
        seen = last_seen(Registry.open(create=False))
        is_checked_early = not standing_url() and not seen.has_hub_token
        if is_checked_early:
            _refuse_bad_input(submission, seen.settings)
        stack.enter_context(prefect_api(verbose=options.verbose))
        if not is_checked_early:
            _refuse_bad_input(submission, _current_settings())
        parameters = submission.model_dump(mode="json", exclude_none=True) | {"refresh": options.refresh}
        record, error = (_hand_over(submission, parameters), None) if options.no_wait else _run(parameters)
    if options.as_json:
        print_json(public_record(record))
    else:
        print_summary(record, show_error=False)
    if error:
        raise error
    return STATUS_OF_VERDICT[record.decision.verdict] if record.decision else 0


def _refuse_bad_input(submission: Submission, settings: Settings) -> None:
    """A typing mistake costs no version number. An outage is left to the flow, which retries."""
    logger.info("Checking %s", submission.repo_id)
    from greenroom.preflight.check import check_submission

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


def _hand_over(submission: Submission, parameters: dict[str, Any]) -> Record:
    from greenroom.flows.runtime.handover import hand_over

    if record := hand_over(submission, parameters, by=current_user()):
        return record
    raise BadInputError(_NO_WORKER)
