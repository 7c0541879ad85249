"""The Hub's webhook."""

import hmac
import os

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from greenroom.errors import TransientError
from greenroom.flows.runtime.events import announce, open_registry
from greenroom.registry.platform import is_paused, last_seen
from greenroom.triggers.queue import CommitQueue
from greenroom.triggers.watches import list_watches
from greenroom.triggers.webhook import Webhook, pushed_commit

SECRET_VARIABLE = "GREENROOM_WEBHOOK_SECRET"
MAX_BODY_BYTES = 1_000_000

router = APIRouter()


@router.post("/hooks/huggingface")
async def huggingface(request: Request) -> dict[str, str]:
    _check_secret(request)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    try:
        webhook = Webhook.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "body"
        raise HTTPException(400, f"This is not the Hub's webhook. {place}: {problem['msg']}.") from None
    try:
        return await run_in_threadpool(_receive, webhook)
    except TransientError as error:
        raise HTTPException(503, str(error), {"Retry-After": "30"}) from error


def _check_secret(request: Request) -> None:
    if not (secret := os.environ.get(SECRET_VARIABLE)):
        raise HTTPException(403, f"Webhooks are off. Start the gateway with {SECRET_VARIABLE} set.")
    given = request.headers.get("X-Webhook-Secret", "")
    if not hmac.compare_digest(given.encode("latin-1"), os.fsencode(secret)):
        raise HTTPException(401, f"The X-Webhook-Secret header does not match {SECRET_VARIABLE}.")


def _receive(webhook: Webhook) -> dict[str, str]:
    registry = open_registry()
    push = pushed_commit(webhook, list_watches(registry), last_seen(registry).settings.hub)
    if isinstance(push, str):
        return {"outcome": "ignored", "reason": push}
    queue = CommitQueue(registry)
    if (commit := queue.offer(push.repo, push.revision, parent=push.parent)) is None:
        return {"outcome": "ignored", "reason": "the commit is known"}
    if is_paused(registry):
        return {"outcome": "queued", "reason": "Greenroom is paused"}
    announce(queue, commit)
    return {"outcome": "announced", "reason": "the commit is new"}
