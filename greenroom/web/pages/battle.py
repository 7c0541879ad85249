"""The blind comparison: two replies, one vote, and then the names."""

import asyncio
import random

from fastapi import APIRouter, Request, Response

from greenroom.arena import deals
from greenroom.evaluation.probes import builtin_probes
from greenroom.formats.conversations.conversation import Conversation
from greenroom.routing.route import RouteError
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of
from greenroom.web.pages.chat import conversation_in
from greenroom.web.responses import render

router = APIRouter()


@router.get("/battle")
async def page(request: Request) -> Response:
    return await _render(request, Conversation())


@router.post("/battle")
async def ask(request: Request) -> Response:
    fields = await read_form(request)
    conversation, message = conversation_in(fields), fields.get("message", "").strip()
    if fields.get("action") == "sample":
        asked = random.choice((await asyncio.to_thread(builtin_probes)).conversations)
    elif fields.get("action") == "skip":
        asked = conversation
    elif message:
        asked = conversation.with_message(message)
    else:
        return await _render(request, conversation)
    context = context_of(request)
    await context.refresher.catch_up()
    try:
        dealt = await deals.deal(context.router, asked)
    except RouteError as error:
        return await _render(request, conversation, draft=message, problem=error)
    return await _render(request, asked, deal=dealt)


@router.post("/battle/vote")
async def vote(request: Request) -> Response:
    fields = await read_form(request)
    registry = context_of(request).registry
    if (side := fields.get("winner")) not in ("a", "b"):
        raise RouteError(400, "A vote is for a or for b.")
    try:
        dealt = await asyncio.to_thread(deals.find_deal, registry, fields.get("battle_id", ""))
        await asyncio.to_thread(deals.vote, registry, dealt, "a" if side == "a" else "b")
    except RouteError as error:
        return await _render(request, Conversation(), problem=error)
    # The conversation goes on from the reply that won.
    going_on = dealt.conversation.with_message((dealt.a if side == "a" else dealt.b).reply, from_bot=True)
    return await _render(request, going_on, deal=dealt, winner=side)


async def _render(
    request: Request,
    conversation: Conversation,
    *,
    deal: deals.Deal | None = None,
    winner: str | None = None,
    draft: str = "",
    problem: RouteError | None = None,
) -> Response:
    records = await asyncio.to_thread(context_of(request).registry.records, "deployed")
    return render(
        request,
        "battle.html",
        status=problem.status if problem else 200,
        names={record.submission_id: record.name for record in records if record.is_admitted},
        conversation=conversation,
        deal=deal,
        winner=winner,
        draft=draft,
        problem=problem,
    )
