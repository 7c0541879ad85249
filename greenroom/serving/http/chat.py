"""`/chat`, and KServe's V1 protocol."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Request
from pydantic import Field

from greenroom.conversations.conversation import Conversation, Message
from greenroom.schema import Value
from greenroom.serving.engine import collect
from greenroom.serving.front import Turn
from greenroom.serving.http.reading import MAX_PROMPTS, check_model, read_body
from greenroom.serving.service import Service


class _ChatBody(Conversation):
    # Needed here, so that a body meant for another route is refused and not taken for an empty chat.
    chat_history: tuple[Message, ...] = Field(fail_fast=True)
    seed: int | None = None


class _PredictBody(Value):
    instances: list[str] = Field(max_length=MAX_PROMPTS)


def chat_routes(service: Service) -> APIRouter:
    router, front, spec = APIRouter(), service.front, service.spec

    async def reply(turn: Turn, seed: int | None = None) -> str:
        (best,) = await collect(front.answer(turn, replace(front.sampling, seed=seed)))
        return best.text

    @router.post("/chat")
    async def chat(request: Request) -> dict[str, str]:
        body = await read_body(request, _ChatBody)
        turn = await front.prepare(body)
        return {
            "model_input": turn.prompt.text,
            "reward_input": turn.reward_input,
            "model_output": await reply(turn, body.seed),
            "model_name": spec.model_name,
        }

    @router.post("/v1/models/{name:path}:predict")
    async def predict(name: str, request: Request) -> dict[str, list[str]]:
        check_model(spec, name)
        body = await read_body(request, _PredictBody)
        turns = [await front.prepare_text(text) for text in body.instances]
        replies = [asyncio.create_task(reply(turn)) for turn in turns]
        try:
            return {"predictions": await asyncio.gather(*replies)}
        finally:  # If one has failed, nobody is waiting for the rest.
            for task in replies:
                task.cancel()

    return router
