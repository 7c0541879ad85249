"""The Hub's webhook: what it sends, and queueing the new commits that we want."""

import hmac
import os
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, ValidationError

from greenroom.errors import TransientError
from greenroom.formats.schema import FrozenModel
from greenroom.pipeline.triggers.queue import CommitQueue
from greenroom.pipeline.triggers.watches import DEFAULT_BRANCH, Watchlist
from greenroom.serving.http.bodies import read_bytes
from greenroom.settings.hub import HubSettings
from greenroom.storage.registry.platform import is_paused, last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.submission.names import is_hub_id
from greenroom.web.context import context_of, has_prefect

SECRET_VARIABLE = "GREENROOM_WEBHOOK_SECRET"
_MAX_BODY_BYTES = 1_000_000
_Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]

router = APIRouter()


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


class _Webhook(FrozenModel):
    event: _Event
    repo: _Repo
    refs: Annotated[tuple[_Ref, ...], Field(fail_fast=True)] | None = Field(None, alias="updatedRefs")


@dataclass(frozen=True)
class _Push:
    repo: str
    revision: str
    parent: str | None


@router.post("/hooks/huggingface")
async def huggingface(request: Request) -> dict[str, str]:
    _check_secret(request)
    body = await read_bytes(request, _MAX_BODY_BYTES)
    try:
        webhook = _Webhook.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "body"
        raise HTTPException(400, f"This is not the Hub's webhook. {place}: {problem['msg']}.") from None
    try:
        return await run_in_threadpool(_receive, context_of(request).registry, webhook)
    except TransientError as error:
        raise HTTPException(503, str(error), {"Retry-After": "30"}) from error


def _check_secret(request: Request) -> None:
    if not (secret := os.environ.get(SECRET_VARIABLE)):
        raise HTTPException(403, f"Webhooks are off. Start the gateway with {SECRET_VARIABLE} set.")
    given = request.headers.get("X-Webhook-Secret", "")
    if not hmac.compare_digest(given.encode("latin-1"), os.fsencode(secret)):
        raise HTTPException(401, f"The X-Webhook-Secret header does not match {SECRET_VARIABLE}.")


def _receive(registry: Registry, webhook: _Webhook) -> dict[str, str]:
    push = _pushed_commit(webhook, Watchlist.read(registry), last_seen(registry).settings.hub)
    if isinstance(push, str):
        return {"outcome": "ignored", "reason": push}
    queue = CommitQueue(registry)
    if (commit := queue.offer(push.repo, push.revision, parent=push.parent)) is None:
        return {"outcome": "ignored", "reason": "the commit is known"}
    if is_paused(registry):
        return {"outcome": "queued", "reason": "Greenroom is paused"}
    if not has_prefect():
        reason = "this gateway has no Prefect server, so `watch` will announce it"
        return {"outcome": "queued", "reason": reason}
    from greenroom.flows.runtime.events import announce

    announce(queue, commit)
    return {"outcome": "announced", "reason": "the commit is new"}


def _pushed_commit(webhook: _Webhook, watchlist: Watchlist, hub: HubSettings) -> _Push | str:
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
        return _Push(repo, webhook.repo.head, None)
    # Tags and pull requests have refs of their own.
    for ref in webhook.refs or ():
        if ref.ref == f"refs/heads/{watch.branch}" and ref.new:
            return _Push(repo, ref.new, ref.old)
    return f"it brings no commit on the branch {watch.branch}"
