"""What the Hub's webhook sends, and which of it is a new commit that we want."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from greenroom.formats.schema import FrozenModel
from greenroom.pipeline.triggers.watches import DEFAULT_BRANCH, Watchlist
from greenroom.settings.hub import HubSettings
from greenroom.submission.names import is_hub_id

_Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]


class _Event(FrozenModel):
    action: str
    scope: str


class _Repo(FrozenModel):
    type: str
    name: str
    head: _Sha | None = Field(None, alias="headSha")


class _Ref(FrozenModel):
    ref: str
    old: _Sha | None = Field(None, alias="oldSha")
    new: _Sha | None = Field(None, alias="newSha")


class Webhook(FrozenModel):
    event: _Event
    repo: _Repo
    refs: Annotated[tuple[_Ref, ...], Field(fail_fast=True)] | None = Field(None, alias="updatedRefs")


@dataclass(frozen=True)
class Push:
    repo: str
    revision: str
    parent: str | None


def pushed_commit(webhook: Webhook, watchlist: Watchlist, hub: HubSettings) -> Push | str:
    """The commit to queue, or why there is none. Its run asks the Hub whether it is still the head."""
    repo = webhook.repo.name
    if webhook.repo.type != "model" or not is_hub_id(repo):
        return "it is not about a model"
    if webhook.event.scope not in ("repo", "repo.content") or webhook.event.action == "delete":
        return "it is not a push"
    if hub.is_mirror(repo):
        return "the repo is our own mirror"
    if (watch := watchlist.watch_for(repo)) is None:
        return "its watch was removed, or its author is watched by name patterns that leave it out"
    if webhook.refs is None and webhook.repo.head and watch.branch == DEFAULT_BRANCH:
        return Push(repo, webhook.repo.head, None)
    # Tags and pull requests have refs of their own.
    for ref in webhook.refs or ():
        if ref.ref == f"refs/heads/{watch.branch}" and ref.new:
            return Push(repo, ref.new, ref.old)
    return f"it brings no commit on the branch {watch.branch}"
