"""The scheduled poll for new commits. It also repeats announcements that no run has answered."""

import logging
from datetime import datetime, timedelta
from typing import Any

from prefect import flow, task
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext

from greenroom.blocks.platform import load_settings
from greenroom.errors import GreenroomError, describe
from greenroom.flows.runtime.events import announce, open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.retries import ON_OUTAGE, UNCACHED
from greenroom.pipeline.triggers.queue import Commit, CommitQueue
from greenroom.pipeline.triggers.triage import watched_heads
from greenroom.pipeline.triggers.watches import Watch, Watchlist
from greenroom.settings.hub import HubSettings
from greenroom.storage.records.record import now
from greenroom.storage.registry.platform import is_paused
from greenroom.system.waiting import within

logger = logging.getLogger(__name__)

# An event that has not become a run after this long is lost.
_EVENT_DELAY = timedelta(seconds=30)
# A run that has started, and has not claimed its commit after this long, may be dead. A second one does no harm.
_LONGEST_WAIT = timedelta(minutes=30)


@flow(flow_run_name="watch")
def watch() -> list[str]:
    """Look for new commits in the watched repos, and announce each to `submit`."""
    registry = open_registry()
    if is_paused(registry):
        return []
    hub, queue, watchlist = load_settings(registry).hub, CommitQueue(registry), Watchlist.read(registry)
    # `up`'s worker calls this function without a flow run, and retries the whole of it.
    ask, problems = poll if FlowRunContext.get() else poll.fn, []
    with logging_to_run():
        for entry in watchlist.watches:
            asked_at = now()
            try:
                found = ask(entry, hub)
            except GreenroomError as error:
                problems.append(f"{entry.name}: {describe(error)}")
                continue
            for repo, revision in found.items():
                if watchlist.watch_for(repo) == entry:
                    queue.offer(repo, revision, head_at=asked_at)
        queue.requeue_outages()
        announced = _announce_unanswered(queue)
    if problems:
        raise GreenroomError("\n".join(problems))
    return announced


@task(task_run_name="poll {entry.name}", retries=2, **ON_OUTAGE, **UNCACHED)
def poll(entry: Watch, hub: HubSettings) -> dict[str, str]:
    awaited = f"the Hub's list of {entry.name}"
    return within(hub.preflight_deadline, awaited, lambda: watched_heads(entry, hub))


def _announce_unanswered(queue: CommitQueue) -> list[str]:
    announced, queued = [], queue.queued()
    times = [commit.announced_at for commit in queued if commit.announced_at]
    runs = _submit_runs_since(min(times)) if times else []
    for commit in queued:
        if commit.announced_at:
            answers = [run.state for run in runs if run.state and _is_answer(run, commit)]
            if any(state.is_cancelled() for state in answers):
                queue.skip(commit, "Its run was cancelled.")
                continue
            if not _is_overdue(answers, now() - commit.announced_at):
                continue
        announce(queue, commit)
        logger.info("Announced %s at %s", commit.repo, commit.revision[:7])
        announced.append(f"{commit.repo}@{commit.revision}")
    return announced


def _is_overdue(answers: list[State[Any]], age: timedelta) -> bool:
    if not answers:
        return age > _EVENT_DELAY
    return all(
        state.is_final() or (not state.is_scheduled() and now() - state.timestamp > _LONGEST_WAIT)
        for state in answers
    )


def _is_answer(run: FlowRun, commit: Commit) -> bool:
    """Whether the commit's last announcement started this run."""
    assert commit.announced_at and run.created
    wanted = {"model_repo": commit.repo, "revision": commit.revision, "announced": True}
    is_for_it = all(run.parameters.get(key) == value for key, value in wanted.items())
    return is_for_it and run.created > commit.announced_at - _EVENT_DELAY


def _submit_runs_since(since: datetime) -> list[FlowRun]:
    recent = filters.FlowRunFilterExpectedStartTime(after_=since - _EVENT_DELAY)
    runs: list[FlowRun] = []
    with get_client(sync_client=True) as client:
        while page := client.read_flow_runs(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=["submit"])),
            flow_run_filter=filters.FlowRunFilter(expected_start_time=recent),
            sort=FlowRunSort.EXPECTED_START_TIME_ASC,
            offset=len(runs),
        ):
            runs += page
    return runs
