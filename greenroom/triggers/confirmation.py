"""What the Hub says now of a queued commit. An announcement is a hint: it may be late, or name a renamed repo."""

from contextlib import suppress
from dataclasses import dataclass

from greenroom.errors import BadInputError
from greenroom.hub.repo import current_name, head_commit
from greenroom.registry.record import now
from greenroom.triggers.queue import Commit, CommitQueue
from greenroom.triggers.watches import Watch, Watchlist


@dataclass(frozen=True)
class Passed:
    """The commit gets no submission."""

    why: str
    # Queued in its place, and not yet announced.
    head: Commit | None = None


def confirm(queue: CommitQueue, commit: Commit, watchlist: Watchlist) -> Watch | Passed:
    """The watch to submit it with, if it is the head of that watch's branch. If not, it leaves the queue."""
    repo = _former_name(queue, commit.repo, watchlist) or commit.repo
    if (watch := watchlist.watch_for(repo)) is None:
        return _skipped(queue, commit, "Its repo is no longer watched.")
    asked_at = now()
    try:
        head = head_commit(repo, watch.branch)
    except BadInputError as error:
        return _skipped(queue, commit, str(error))
    if repo != commit.repo:
        why = f"Its repo was renamed, and is watched as {repo}."
        queue.skip(commit, why)
    elif head == commit.revision or _is_still_owed(commit, queue.find(repo, head)):
        return watch
    else:
        why = f"the head of {watch.branch} is {head[:7]}"
        queue.drop(commit, why)
        why = f"This commit is superseded: {why}."
    return Passed(why, queue.offer(repo, head, head_at=asked_at))


def _skipped(queue: CommitQueue, commit: Commit, why: str) -> Passed:
    queue.skip(commit, why)
    return Passed(why)


def _is_still_owed(commit: Commit, head: Commit | None) -> bool:
    """Another try after an outage, where what came after it deserved no submission of its own."""
    return bool(commit.submission_id and head and head.state == "skipped")


def _former_name(queue: CommitQueue, repo: str, watchlist: Watchlist) -> str | None:
    """The name under which a repo that is new to us is watched, or was. The Hub redirects a former name."""
    named = [watch.name for watch in watchlist.watches if not watch.is_pattern]
    if repo.lower() in map(str.lower, named) or queue.last_submitted(repo):
        return None
    if not any(watch.covers(repo) for watch in watchlist.watches):
        named += [watch.name for watch in watchlist.removed if not watch.is_pattern]
        named += [commit.repo for commit in queue.latest() if watchlist.has_covered(commit.repo)]
    for name in dict.fromkeys(named):
        with suppress(BadInputError):
            if name.lower() != repo.lower() == current_name(name).lower():
                return name
    return None
