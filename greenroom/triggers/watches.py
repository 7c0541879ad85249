"""A watch: a repo, or an author's repos by a name pattern, and the settings to submit its commits with."""

import re
from fnmatch import fnmatchcase
from typing import Any

import sqlalchemy as sa

from greenroom.errors import BadInputError
from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.schema import Value, nearest
from greenroom.submission.location import is_folder
from greenroom.submission.submission import Submission

DEFAULT_KEEP = 2
DEFAULT_BRANCH = "main"


class Watch(Value):
    # ORG/NAME, where NAME may have * and ? in it.
    name: str
    # Every setting but the repo. Its `revision` is the branch that is watched.
    template: Submission
    keep: int = DEFAULT_KEEP

    @classmethod
    def from_typed(cls, typed: dict[str, Any], keep: int = DEFAULT_KEEP) -> "Watch":
        """`model_repo` is a repo, a pattern, or an author alone for all of their repos."""
        name = str(typed.get("model_repo") or "").strip()
        if name and "/" not in name.rstrip("/"):
            name = f"{name.rstrip('/')}/*"
        is_pattern = bool(re.fullmatch(r"[^/*?]+/[^/]*[*?][^/]*", name))
        example = re.sub("[*?]", "x", name) if is_pattern else name
        template = Submission.from_typed(typed | {"model_repo": example}, "The watch")
        if is_folder(template.model_repo):
            raise BadInputError("Only repos on the Hub can be watched. For a folder, use `greenroom submit`.")
        return cls(name=name if is_pattern else template.model_repo, template=template, keep=keep)

    @property
    def author(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_pattern(self) -> bool:
        return "*" in self.name or "?" in self.name

    @property
    def branch(self) -> str:
        return self.template.revision or DEFAULT_BRANCH

    def covers(self, repo: str) -> bool:
        return fnmatchcase(repo.lower(), self.name.lower())

    def submission_for(self, repo: str, commit: str) -> Submission:
        # An id depends on how its repo is spelled, so a watched repo is always spelled as its watch is.
        spelled = repo if self.is_pattern else self.name
        return self.template.model_copy(update={"model_repo": spelled, "revision": commit})


def watch_for(watches: list[Watch], repo: str) -> Watch | None:
    """A repo's own watch, else the longest pattern that covers it.

    A repo that only a webhook tells of gets default settings, unless patterns pick among its author's repos.
    """
    if covering := [watch for watch in watches if watch.covers(repo)]:
        return max(covering, key=lambda watch: (not watch.is_pattern, len(watch.name)))
    unlisted = Watch(name=repo, template=Submission(model_repo=repo))
    is_left_out = any(w.is_pattern and w.author.lower() == unlisted.author.lower() for w in watches)
    return None if is_left_out else unlisted


def list_watches(registry: Registry) -> list[Watch]:
    with registry.database.reading() as connection:
        documents = connection.scalars(sa.select(tables.watches.c.watch).order_by(tables.watches.c.name))
        return [Watch.model_validate(document) for document in documents]


def save_watch(registry: Registry, watch: Watch) -> None:
    name = watch.name.lower()
    with registry.database.writing() as connection:
        connection.execute(tables.watches.delete().where(tables.watches.c.name == name))
        connection.execute(tables.watches.insert().values(name=name, watch=watch.model_dump(mode="json")))


def remove_watch(registry: Registry, name: str) -> None:
    with registry.database.writing() as connection:
        if connection.execute(tables.watches.delete().where(tables.watches.c.name == name.lower())).rowcount:
            return
        hint = nearest(name.lower(), connection.scalars(sa.select(tables.watches.c.name)))
    raise BadInputError(f"{name} is not watched. {hint or '`greenroom watch list` shows what is.'}")
