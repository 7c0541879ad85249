"""Talking to one submission. The conversation travels in the form, so the gateway remembers nothing."""

import asyncio

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation
from greenroom.routing.route import RouteError
from greenroom.storage.registry.champion_history import champion_id
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of
from greenroom.web.responses import render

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


def conversation_in(fields: dict[str, str]) -> Conversation:
    """What the page carried, with the persona as it is now in the form."""
    try:
        carried = Conversation.model_validate_json(fields.get("conversation") or "{}")
    except ValidationError:
        raise BadInputError("The conversation in this form cannot be read. Start a new one.") from None
    return carried.model_copy(update={"memory": fields.get("memory", carried.memory).strip()})
