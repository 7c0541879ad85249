"""Every commit that we have heard of, and what became of it.

Events may come twice or never, so they only wake a run up. The claim here decides, and it is made in the
transaction that creates the submission: one commit gives one submission.
"""

from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from greenroom.formats.schema import FrozenModel
from greenroom.pipeline.triggers.watches import Watch
from greenroom.settings import Settings
from greenroom.storage.records.record import Record, now
from greenroom.storage.registry import tables
from greenroom.storage.registry.registry import Registry, insert_record, update_record

# Runs that one commit gets while outages or crashes keep failing it.
MAX_ATTEMPTS = 5

State = Literal["queued", "superseded", "skipped", "submitted"]

_rows = tables.commits.c


class Commit(FrozenModel):
    repo: str
    revision: str
    state: State = "queued"
    note: str | None = None
    announced_at: datetime | None = None
    superseded_at: datetime | None = None
    # Of the files that we use, so that a commit which changes none of them can be told.
    fingerprint: str | None = None
    submission_id: str | None = None
    attempts: int = 0


class CommitQueue:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._database = registry.database

    def offer(
        self, repo: str, revision: str, *, parent: str | None = None, head_at: datetime | None = None
    ) -> Commit | None:
        """Queue a commit in place of any other of its repo. None if it was known.

        Webhooks can overtake one another. So a commit's `parent` is noted as past, and a commit that the Hub
        itself gave as the head, at the time `head_at`, is queued again if it had been superseded before that.
        """
        with self._database.writing() as connection:
            known = self.find(repo, revision)
            if known and not (head_at and known.superseded_at and known.superseded_at <= head_at):
                return None
            past = self._select(_same_repo(repo) & (_rows.state == "queued"))
            if parent and parent != revision and not self.find(repo, parent):
                past.append(Commit(repo=repo, revision=parent))
            for older in past:
                _save(connection, older, **_superseded(f"{revision[:7]} came after it"))
            commit = known or Commit(repo=repo, revision=revision)
            return _save(connection, commit, state="queued", note=None, announced_at=None, superseded_at=None)

    def find(self, repo: str, revision: str) -> Commit | None:
        return next(iter(self._select(_same_repo(repo) & (_rows.revision == revision))), None)

    def queued(self) -> list[Commit]:
        return self._select(_rows.state == "queued")

    def latest(self, *, but: State = "superseded") -> list[Commit]:
        """The commit of each repo that was heard of last, leaving out those superseded and those in `but`."""
        counts = _rows.state.not_in(("superseded", but))
        numbers = sa.select(sa.func.max(_rows.number)).where(counts).group_by(_rows.repo)
        return self._select(_rows.number.in_(numbers))

    def last_submitted(self, repo: str) -> Commit | None:
        """The latest commit of the repo whose submission is not waiting for another try."""
        submitted = self._select(_same_repo(repo) & (_rows.state == "submitted"))
        return next((commit for commit in reversed(submitted) if not self._is_worth_retrying(commit)), None)

    def mark_announced(self, commit: Commit) -> None:
        self._change_if(commit, "queued", announced_at=now())

    def skip(self, commit: Commit, why: str) -> None:
        self._change_if(commit, "queued", state="skipped", note=why)

    def drop(self, commit: Commit, why: str) -> None:
        """Take a commit off the queue. If it is still the head when its repo is next polled, it returns."""
        self._change_if(commit, "queued", **_superseded(why))

    def reconsider(self, watch: Watch) -> None:
        """A head that other settings skipped may suit these, so the next poll queues it again."""
        for commit in self.latest():
            if watch.covers(commit.repo):
                self._change_if(commit, "skipped", **_superseded("its watch was changed"))

    def claim(
        self, commit: Commit, watch: Watch, settings: Settings, *, fingerprint: str | None, flow_run_id: str
    ) -> Record | None:
        """The commit's one submission, for the one caller that is to run it."""
        before = None
        with self._database.writing() as connection:
            current = self.find(commit.repo, commit.revision)
            if current is None or current.state != "queued":
                return None
            if current.submission_id:
                before, record = update_record(
                    connection, current.submission_id, lambda failed: failed.started_over(flow_run_id)
                )
            else:
                submission = watch.submission_for(commit.repo, commit.revision)
                by = f"the watch on {watch.name}"
                record = insert_record(
                    connection, submission, settings, by=by, flow_run_id=flow_run_id, watch=watch.name
                )
            claimed = {"submission_id": record.submission_id, "attempts": current.attempts + 1}
            _save(connection, current, state="submitted", fingerprint=fingerprint, **claimed)
        self._registry.notify(before, record)
        return record

    def requeue_outages(self) -> None:
        """Queue again each repo's latest commit if an outage failed its submission."""
        for commit in self.latest(but="skipped"):
            is_open = commit.state == "submitted" and commit.attempts < MAX_ATTEMPTS
            if is_open and self._is_worth_retrying(commit):
                with self._database.writing() as connection:
                    if self.find(commit.repo, commit.revision) == commit:
                        _save(connection, commit, state="queued", announced_at=None)

    def _select(self, condition: sa.ColumnElement[bool]) -> list[Commit]:
        query = sa.select(_rows.details).where(condition).order_by(_rows.number)
        with self._database.reading() as connection:
            return [Commit.model_validate(document) for document in connection.scalars(query)]

    def _is_worth_retrying(self, commit: Commit) -> bool:
        record = self._registry.get(str(commit.submission_id))
        return record.status == "failed" and record.is_worth_retrying

    def _change_if(self, commit: Commit, was: State, **fields: Any) -> None:
        with self._database.writing() as connection:
            current = self.find(commit.repo, commit.revision)
            if current and current.state == was:
                _save(connection, current, **fields)


def _superseded(why: str) -> dict[str, Any]:
    return {"state": "superseded", "note": why, "superseded_at": now()}


def _same_repo(repo: str) -> sa.ColumnElement[bool]:
    return _rows.repo == repo.lower()


def _save(connection: sa.Connection, commit: Commit, **fields: Any) -> Commit:
    saved = commit.model_copy(update=fields)
    details = saved.model_dump(mode="json")
    values = {"state": saved.state, "submission_id": saved.submission_id, "details": details}
    this = _same_repo(saved.repo) & (_rows.revision == saved.revision)
    if not connection.execute(tables.commits.update().where(this).values(values)).rowcount:
        row = {"repo": saved.repo.lower(), "revision": saved.revision, **values}
        connection.execute(tables.commits.insert().values(row))
    return saved
