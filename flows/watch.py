"""The scheduled poll for new commits. It also repeats announcements that no run has answered."""

import logging
from datetime import timedelta

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort

from greenroom.blocks.platform import load_settings
from greenroom.errors import GreenroomError, describe
from greenroom.flows.runtime.events import announce, open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.retries import retried_task
from greenroom.hub.settings import HubSettings
from greenroom.registry.platform import is_paused
from greenroom.registry.record import now
from greenroom.triggers.polling import heads
from greenroom.triggers.queue import Commit, CommitQueue
from greenroom.triggers.watches import Watch, list_watches, watch_for
from greenroom.waiting import within

logger = logging.getLogger(__name__)

# An event that has not become a run after this long is lost.
_EVENT_DELAY = timedelta(seconds=30)
# A run that has not claimed its commit after this long may be dead. A second one does no harm.
_LONGEST_WAIT = timedelta(minutes=30)


@flow(flow_run_name="watch")
def watch() -> list[str]:
    """Look for new commits in the watched repos, and announce each to `submit`."""
    registry = open_registry()
    if is_paused(registry):
        return []
    hub, queue, watches = load_settings(registry).hub, CommitQueue(registry), list_watches(registry)
    problems = []
    with logging_to_run():
        for entry in watches:
            try:
                found = poll(entry, hub)
            except GreenroomError as error:
                problems.append(f"{entry.name}: {describe(error)}")
                continue
            for repo, revision in found.items():
                if watch_for(watches, repo) == entry:
                    queue.offer(repo, revision, is_head=True)
        queue.requeue_outages()
        announced = _announce_unanswered(queue)
    if problems:
        raise GreenroomError("\n".join(problems))
    return announced


@retried_task("poll", task_run_name="poll {entry.name}")
def poll(entry: Watch, hub: HubSettings) -> dict[str, str]:
    return within(hub.preflight_deadline, f"the Hub's list of {entry.name}", lambda: heads(entry, hub))


def _announce_unanswered(queue: CommitQueue) -> list[str]:
    announced = []
    for commit in queue.queued():
        if commit.announced_at:
            age, answers = now() - commit.announced_at, _answers(commit)
            if any(run.state and run.state.is_cancelled() for run in answers):
                queue.skip(commit, "Its run was cancelled.")
                continue
            is_waiting = any(run.state and not run.state.is_final() for run in answers)
            if age < (_LONGEST_WAIT if is_waiting else timedelta() if answers else _EVENT_DELAY):
                continue
        announce(queue, commit)
        logger.info("Announced %s at %s", commit.repo, commit.revision[:7])
        announced.append(f"{commit.repo}@{commit.revision}")
    return announced


def _answers(commit: Commit) -> list[FlowRun]:
    """The submit runs that the commit's last announcement started."""
    assert commit.announced_at
    since = filters.FlowRunFilterExpectedStartTime(after_=commit.announced_at - _EVENT_DELAY)
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=["submit"])),
            flow_run_filter=filters.FlowRunFilter(expected_start_time=since),
            sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        )
    wanted = {"model_repo": commit.repo, "revision": commit.revision, "announced": True}
    return [run for run in runs if all(run.parameters.get(key) == value for key, value in wanted.items())]
