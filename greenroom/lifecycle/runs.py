"""The unfinished runs of a submission.

Each is on the record from when it is promised until it ends. So the run that ends last knows that the
verdict is its to write, and the reaper can tell a live run's things from a dead one's.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.lifecycle.protection import needed_live
from greenroom.processes import Process
from greenroom.registry.record import Duty, Record, Run, now
from greenroom.registry.registry import Registry
from greenroom.stages import Stage
from greenroom.targets.factory import open_target
from greenroom.users import AUTOMATIC

logger = logging.getLogger(__name__)

_HEARTBEAT = timedelta(seconds=30)
# A run on another machine is taken for dead after this long without a heartbeat.
SILENCE = timedelta(minutes=5)
NOT_ACTIVATED = "It could not be activated"


def begin(registry: Registry, submission_id: str, duty: Duty, flow_run_id: str | None) -> Record:
    def change(record: Record) -> Record:
        record.refuse_blend(duty)
        earlier = record.runs.get(duty)
        # Prefect starts a run again, in another pod, only when it has lost the first.
        is_rerun = earlier and flow_run_id and earlier.flow_run_id == flow_run_id
        if earlier and earlier.process and not is_dead(earlier) and not is_rerun:
            raise BadInputError(f"{submission_id} already has a {duty} run under way. Wait for it to end.")
        if duty == "submit" and record.status == "failed":
            record = record.started_over(flow_run_id)
        needed = {"submit": "pending", "activate": "inactive"}.get(duty, "deployed")
        # A measure that was promised still runs, and fails, so that the verdict is written.
        if record.status != needed and not (earlier and duty in ("profile", "score")):
            raise BadInputError(f"{submission_id} is {record.status}, and {duty} needs it to be {needed}.")
        if record.error and record.error.startswith(f"{duty}:"):
            record = record.changed(error=None)
        return record.with_run(duty, Run(flow_run_id=flow_run_id, process=Process.of()))

    return registry.update(submission_id, change)


def promise(registry: Registry, submission_id: str, duty: Duty, flow_run_id: str) -> None:
    """Note a run that waits for a worker, unless a quick worker has already begun it."""

    def change(record: Record) -> Record:
        has_begun = duty in record.runs or record.stage(duty)
        return record if has_begun else record.with_run(duty, Run(flow_run_id=flow_run_id))

    registry.update(submission_id, change)


def end(registry: Registry, submission_id: str, duty: Duty, *, seen: Run | None = None) -> bool:
    """Close this process's run, or the one `seen`.

    True for exactly one of a submission's runs: the last, which now owes the verdict.
    """
    owes_verdict = False

    def change(record: Record) -> Record:
        nonlocal owes_verdict
        if _is_taken_over(record, duty, seen):
            return record
        run, rest = record.runs.get(duty), record.without_run(duty)
        is_last = rest.runs.keys() <= {"activate"}
        owes_verdict = bool(run) and is_last and duty != "activate" and record.status != "failed"
        if run and owes_verdict:
            return rest.with_run("verdict", Run(flow_run_id=run.flow_run_id, process=Process.of()))
        return rest

    registry.update(submission_id, change)
    return owes_verdict


def abort(
    registry: Registry,
    submission_id: str,
    duty: Duty,
    cause: str,
    *,
    may_pass: bool = False,
    seen: Run | None = None,
) -> bool:
    """Clean up after this process's run, or the one `seen`, which did not finish.

    `may_pass`: the cause is an outage. False if another run has taken over, whose record this now is.
    """
    record, is_ours = registry.get(submission_id), False
    if _is_taken_over(record, duty, seen):
        return False
    # Once it is deployed it can be promoted at any moment, so only the transaction can tell whether it must go.
    is_early = (
        record.status != "deployed" if duty == "activate" else (duty, record.status) == ("submit", "pending")
    )
    if is_early:
        _remove(record)

    def change(record: Record) -> Record:
        nonlocal is_ours
        # Removing took time. And a run that the reaper took for dead has failed already.
        is_ours = not _is_taken_over(record, duty, seen) and duty in unfinished(record)
        if not is_ours:
            return record
        if duty == "submit" and _is_relied_on(registry, record):
            return record.changed(error=record.error or f"{duty}: {cause}")
        if duty == "submit":
            failed = record.moved_to("failed", by=AUTOMATIC, why=cause)
            return failed.changed(error=cause, is_worth_retrying=may_pass, runs={})
        if duty == "activate" and record.status == "deployed":
            return record
        if duty == "activate":
            return record.changed(error=f"{NOT_ACTIVATED}: {cause}", service_url=None)
        # The service stays, and this stage's gates are undecided.
        stage = record.stage(duty) or Stage(name=duty, seconds=0)
        return record.with_stage(stage.model_copy(update={"error": cause})).changed(error=f"{duty}: {cause}")

    record = registry.update(submission_id, change)
    if is_ours and not is_early and record.status == "failed":
        _remove(record)
    return is_ours


def _is_relied_on(registry: Registry, record: Record) -> bool:
    """Someone has put it to use before its verdict. Its gates stay undecided, and it does not fail."""
    if record.status == "pending":
        return False
    return bool(record.pinned or record.forced_by or record.crowning) or record.submission_id in needed_live(
        registry
    )


def _remove(record: Record) -> None:
    try:
        open_target(record.settings).remove(record.submission_id)
    except GreenroomError as error:  # The target may be why the run failed, and the record must say so.
        logger.warning("What %s has on the target is left for the reaper: %s", record.submission_id, error)


def is_under_way(record: Record, duty: Duty) -> bool:
    return duty in record.runs and not is_dead(record.runs[duty])


def unfinished(record: Record) -> dict[Duty, Run]:
    """With the submit run that a pending submission waits for."""
    if record.status == "pending" and not record.runs:
        return {"submit": Run(flow_run_id=record.flow_run_id, seen_at=record.history[-1].at)}
    return record.runs


def _is_taken_over(record: Record, duty: Duty, seen: Run | None = None) -> bool:
    """Prefect queues a run again as its pod is told to stop, so the second can begin before the first has ended."""
    run, this = unfinished(record).get(duty), Process.of()
    if seen:
        return run != seen
    return bool(run and run.process and (run.process.host, run.process.pid) != (this.host, this.pid))


def is_dead(run: Run) -> bool:
    if run.process is None:
        return False
    return not run.process.is_alive() if run.process.is_here else now() - run.seen_at > SILENCE


@contextmanager
def heartbeat(registry: Registry, submission_id: str, duty: Duty) -> Iterator[None]:
    def touched(record: Record) -> Record:
        if (run := record.runs.get(duty)) is None or _is_taken_over(record, duty):
            return record
        return record.with_run(duty, run.model_copy(update={"seen_at": now()}))

    def beat() -> None:
        while not stopped.wait(_HEARTBEAT.total_seconds()):
            with suppress(TransientError):
                registry.update(submission_id, touched)

    stopped = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
