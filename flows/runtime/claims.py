"""Turning an announced commit into its one submission, or saying why it gets none."""

from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import announce, open_registry
from greenroom.flows.runtime.retries import retried_task
from greenroom.flows.runtime.slots import Slot
from greenroom.registry.platform import is_paused
from greenroom.registry.record import Record
from greenroom.settings import Settings
from greenroom.submission.submission import Submission
from greenroom.triggers.confirmation import Passed, confirm
from greenroom.triggers.queue import Commit, CommitQueue
from greenroom.triggers.triage import triage
from greenroom.triggers.watches import Watchlist


def admit_commit(announced: Submission, settings: Settings, slot: Slot) -> Record | str:
    """The commit stays queued while this waits for a slot, so a newer one can still supersede it."""
    # A run that is retried in Prefect keeps its id, and with it the submission that it had claimed.
    if claimed := open_registry().of_flow_run(str(flow_runs.current().id)):
        return claimed
    if isinstance(refusal := _still_queued(announced), str):
        return refusal
    slot.take_for_new_service(open_registry())
    return claim(announced, settings)


@retried_task("claim")
def claim(announced: Submission, settings: Settings) -> Record | str:
    registry = open_registry()
    queue = CommitQueue(registry)
    if isinstance(commit := _still_queued(announced), str):
        return commit
    if isinstance(confirmed := confirm(queue, commit, Watchlist.read(registry)), Passed):
        if confirmed.head:
            announce(queue, confirmed.head)
        return confirmed.why
    found = triage(commit, confirmed, queue.last_submitted(commit.repo))
    if found.why_not:
        queue.skip(commit, found.why_not)
        return found.why_not
    run_id = str(flow_runs.current().id)
    claimed = queue.claim(commit, confirmed, settings, fingerprint=found.fingerprint, flow_run_id=run_id)
    return claimed or "Another run, or a newer commit, came first."


def _still_queued(announced: Submission) -> Commit | str:
    registry = open_registry()
    commit = CommitQueue(registry).find(announced.model_repo, announced.revision or "")
    if commit is None:
        return "No watch or webhook announced this commit. To submit it yourself, leave `announced` off."
    if commit.state != "queued":
        return f"This commit is already {commit.state}: {commit.note or commit.submission_id}"
    return (
        "Greenroom is paused. The commit stays queued until `greenroom resume`."
        if is_paused(registry)
        else commit
    )
