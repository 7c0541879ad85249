"""The Hub's webhook."""

import hmac
import os

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from greenroom.errors import TransientError
from greenroom.pipeline.triggers.queue import CommitQueue
from greenroom.pipeline.triggers.watches import Watchlist
from greenroom.pipeline.triggers.webhook import Webhook, pushed_commit
from greenroom.serving.http.bodies import read_bytes
from greenroom.storage.registry.platform import is_paused, last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.web.context import context_of, has_prefect

SECRET_VARIABLE = "GREENROOM_WEBHOOK_SECRET"
MAX_BODY_BYTES = 1_000_000

router = APIRouter()


@router.post("/hooks/huggingface")
async def huggingface(request: Request) -> dict[str, str]:
    _check_secret(request)
    body = await read_bytes(request, MAX_BODY_BYTES)
    try:
        webhook = Webhook.model_validate_json(body)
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


def _receive(registry: Registry, webhook: Webhook) -> dict[str, str]:
    push = pushed_commit(webhook, Watchlist.read(registry), last_seen(registry).settings.hub)
    if isinstance(push, str):
        return {"outcome": "ignored", "reason": push}
    queue = CommitQueue(registry)
    if (commit := queue.offer(push.repo, push.revision, parent=push.parent)) is None:
        return {"outcome": "ignored", "reason": "the commit is known"}
    if is_paused(registry):
        return {"outcome": "queued", "reason": "Greenroom is paused"}
    if not has_prefect():
        return {
            "outcome": "queued",
            "reason": "this gateway has no Prefect server, so `watch` will announce it",
        }
    from greenroom.flows.runtime.events import announce

    announce(queue, commit)
    return {"outcome": "announced", "reason": "the commit is new"}
