"""The pages for talking: to one submission, or in a blind battle to two, whose names show after the vote.

The conversation travels in the form, so the gateway remembers nothing.
"""

import asyncio
import random

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from greenroom.arena import deals
from greenroom.errors import BadInputError
from greenroom.evaluation.probes import builtin_probes
from greenroom.formats.conversations.conversation import Conversation
from greenroom.routing.route import RouteError
from greenroom.storage.registry.champion_history import champion_id
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of
from greenroom.web.responses import render

router = APIRouter()


@router.get("/chat")
def chat_page(request: Request) -> Response:
    return _render_chat(request, request.query_params.get("model", ""), Conversation())


@router.post("/chat")
async def send(request: Request) -> Response:
    fields = await read_form(request)
    model, message = fields.get("model", ""), fields.get("message", "").strip()
    conversation = _conversation_in(fields)
    if message:
        asked = conversation.with_message(message)
        try:
            reply = await context_of(request).router.chat(model, asked)
        except RouteError as error:
            return await asyncio.to_thread(_render_chat, request, model, conversation, message, error)
        conversation = asked.with_message(reply["model_output"], from_bot=True)
    return await asyncio.to_thread(_render_chat, request, model, conversation)


@router.get("/battle")
async def battle_page(request: Request) -> Response:
    return await _render_battle(request, Conversation())


@router.post("/battle")
async def ask_both(request: Request) -> Response:
    fields = await read_form(request)
    conversation, message = _conversation_in(fields), fields.get("message", "").strip()
    if fields.get("action") == "sample":
        asked = random.choice((await asyncio.to_thread(builtin_probes)).conversations)
    elif fields.get("action") == "skip":
        asked = conversation
    elif message:
        asked = conversation.with_message(message)
    else:
        return await _render_battle(request, conversation)
    context = context_of(request)
    await context.refresher.catch_up()
    try:
        dealt = await deals.deal(context.router, asked)
    except RouteError as error:
        return await _render_battle(request, conversation, draft=message, problem=error)
    return await _render_battle(request, asked, deal=dealt)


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
        return await _render_battle(request, Conversation(), problem=error)
    # The conversation goes on from the reply that won.
    going_on = dealt.conversation.with_message((dealt.a if side == "a" else dealt.b).reply, from_bot=True)
    return await _render_battle(request, going_on, deal=dealt, winner=side)


def _render_chat(
    request: Request,
    model: str,
    conversation: Conversation,
    draft: str = "",
    problem: RouteError | None = None,
) -> Response:
    registry = context_of(request).registry
    return render(
        request,
        "chat.html",
        status=problem.status if problem else 200,
        records=registry.records("deployed")[::-1],
        champion=champion_id(registry),
        model=model,
        conversation=conversation,
        draft=draft,
        problem=problem,
    )


async def _render_battle(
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


def _conversation_in(fields: dict[str, str]) -> Conversation:
    """What the page carried, with the persona as it is now in the form."""
    try:
        carried = Conversation.model_validate_json(fields.get("conversation") or "{}")
    except ValidationError:
        raise BadInputError("The conversation in this form cannot be read. Start a new one.") from None
    return carried.model_copy(update={"memory": fields.get("memory", carried.memory).strip()})
