"""Putting right what killed runs left. It is safe at any time: a live run's things are never touched."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from greenroom.errors import GreenroomError
from greenroom.home import home
from greenroom.lifecycle import health, runs
from greenroom.lifecycle.cache import Cache
from greenroom.lifecycle.resumption import Reschedule, resume
from greenroom.lifecycle.transitions import note_lost_service
from greenroom.lifecycle.verdict import write_verdict
from greenroom.registry.record import Record, Run, now
from greenroom.registry.registry import Registry
from greenroom.settings import Settings
from greenroom.store.factory import open_store
from greenroom.store.upkeep import discard_unfinished
from greenroom.targets.base import Presence
from greenroom.targets.factory import open_target
from greenroom.targets.logfiles import rotate_logs
from greenroom.units import format_bytes

logger = logging.getLogger(__name__)

# Given a flow run that has not begun its work, says why it never will, or None if it still may.
Obituary = Callable[[str], str | None]


@dataclass(frozen=True)
class Ending:
    """How a run ended that did not say so itself."""

    # Worded to follow "Its submit run". This is all that we know without Prefect.
    how: str = "was killed, or could not reach the registry to say how it ended."
    may_pass: bool = True


# Given a flow run whose process has gone.
PostMortem = Callable[[str], Ending]


@dataclass
class Reaped:
    mended: list[str] = field(default_factory=list)
    dead_flow_runs: list[str] = field(default_factory=list)

    def note(self, what: str) -> None:
        logger.info("%s", what)
        self.mended.append(what)


def reap(
    registry: Registry,
    settings: Settings,
    obituary: Obituary,
    reschedule: Reschedule = lambda _: False,
    post_mortem: PostMortem = lambda _: Ending(),
) -> Reaped:
    reaped, busy = Reaped(), registry.busy()
    for record in busy:
        with _going_on(record.submission_id):
            close_dead_runs(registry, record, obituary, reaped, reschedule, post_mortem)
    # A submission stays on the target and in the store that it began with, whatever the blocks say now.
    in_use = [settings, *(record.settings for record in (*busy, *registry.records("deployed")))]
    for each in {each.target.model_dump_json(): each for each in in_use}.values():
        with _going_on(f"the {each.target.type} target"):
            _reconcile_target(registry, each, reaped)
    for each in {each.resolved().store: each for each in in_use}.values():
        with _going_on(f"the {each.store.type} store"):
            for key in discard_unfinished(open_store(each)):
                reaped.note(f"Deleted the unfinished {key} from the store")
    with _going_on("the cache"):
        for entry, why_kept in Cache(registry, settings).shrink(settings.store.cache_gb * 1e9):
            if not why_kept:
                reaped.note(f"Freed {format_bytes(entry.bytes)} of the cache (store.cache_gb): {entry.model}")
    rotate_logs(home())
    return reaped


@contextmanager
def _going_on(subject: str) -> Iterator[None]:
    """Each new submission reaps first, so one thing that cannot be mended must not stop them all."""
    try:
        yield
    except GreenroomError as error:
        logger.warning("Could not look after %s: %s", subject, error)


def close_dead_runs(
    registry: Registry,
    record: Record,
    obituary: Obituary = lambda _: None,
    reaped: Reaped | None = None,
    reschedule: Reschedule = lambda _: False,
    post_mortem: PostMortem = lambda _: Ending(),
) -> None:
    reaped = reaped or Reaped()
    submission_id = record.submission_id
    for duty, run in runs.unfinished(record).items():
        is_lost = runs.is_dead(run) or (run.process is None and not run.flow_run_id and _is_old(run))
        may_pass = False
        if is_lost:
            ending = post_mortem(run.flow_run_id) if run.flow_run_id else Ending()
            cause, may_pass = f"Its {duty} run {ending.how}", ending.may_pass
        elif run.process or not run.flow_run_id or not (cause := obituary(run.flow_run_id) or ""):
            continue
        # It may have ended by itself since we read the record.
        if runs.unfinished(registry.get(submission_id)).get(duty) != run:
            continue
        if is_lost and duty == "submit" and resume(registry, record, run, reschedule):
            reaped.note(f"{submission_id}: {cause} It runs again, and attaches to its job.")
            continue
        if duty != "verdict" and not runs.abort(
            registry, submission_id, duty, cause, may_pass=may_pass, seen=run
        ):
            continue
        if runs.end(registry, submission_id, duty, seen=run):
            write_verdict(registry, submission_id)
        reaped.note(f"{submission_id}: {cause}")
        if is_lost and run.flow_run_id:
            reaped.dead_flow_runs.append(run.flow_run_id)


def _is_old(run: Run) -> bool:
    return now() - run.seen_at > runs.SILENCE


def _reconcile_target(registry: Registry, settings: Settings, reaped: Reaped) -> None:
    target = open_target(settings)
    for owner, presence in target.survey().items():
        record = registry.find(owner)
        if presence.has_awaited_job or (record and (record.runs or record.status == "pending")):
            continue
        if record is None and presence.has_service:
            logger.warning("The service of %s is not in this registry, so it is left running.", owner)
        elif record is None or record.status != "deployed":
            target.remove(owner)
            reaped.note(f"Removed what {owner} had left on the target")
        elif why := _why_lost(record, presence):
            if note_lost_service(registry, owner, why, seen=record):
                reaped.note(f"{owner} is inactive now: {why}")
        elif presence.has_profiler:
            target.remove_profiler(owner)
            reaped.note(f"Removed the profiler that {owner} had left on the target")


def _why_lost(record: Record, presence: Presence) -> str | None:
    """It is looked at again, since it may have been started after the survey."""
    return None if presence.has_service and health.restarts_itself(record) else health.why_down(record)
