"""Talking to one submission."""

import asyncio

from fastapi import APIRouter, Request, Response

from greenroom.conversations.conversation import Conversation
from greenroom.registry.succession import champion_id
from greenroom.routing.errors import RouteError
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of
from greenroom.web.pages.talk import conversation_in
from greenroom.web.rendering import render

router = APIRouter()


@router.get("/chat")
def page(request: Request) -> Response:
    return _render(request, request.query_params.get("model", ""), Conversation())


@router.post("/chat")
async def send(request: Request) -> Response:
    fields = await read_form(request)
    model, message = fields.get("model", ""), fields.get("message", "").strip()
    conversation = conversation_in(fields)
    if message:
        asked = conversation.with_message(message)
        try:
            reply = await context_of(request).router.chat(model, asked)
        except RouteError as error:
            return await asyncio.to_thread(_render, request, model, conversation, message, error)
        conversation = asked.with_message(reply["model_output"], from_bot=True)
    return await asyncio.to_thread(_render, request, model, conversation)


def _render(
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
