"""OpenAI's routes: completions from the bare engine, chat completions through the chat front."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from greenroom.serving.engine import Deltas, Engine, Sampling
from greenroom.serving.http.openai_bodies import ChatCompletionBody, CompletionBody
from greenroom.serving.http.openai_replies import CHAT_COMPLETION, COMPLETION, Json, respond
from greenroom.serving.http.reading import check_model, read_body
from greenroom.serving.service import Service


def openai_routes(service: Service) -> APIRouter:
    router, front, spec = APIRouter(), service.front, service.spec
    card = {"id": spec.model_name, "object": "model", "created": int(time.time()), "owned_by": "greenroom"}

    @router.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        """OpenAI's model card and KServe's model status share this path."""
        check_model(spec, name)
        return {**card, "name": name, "ready": True}

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        check_model(spec, body.model)
        prompts = [
            await asyncio.to_thread(service.prompts.encode, prompt) if isinstance(prompt, str) else prompt
            for prompt in body.prompt
        ]
        deltas = _in_turn(service.engine, prompts, body.sampling(Sampling()))
        return await respond(COMPLETION, body, spec.model_name, sum(map(len, prompts)), deltas)

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatCompletionBody)
        check_model(spec, body.model)
        cue = await front.prepare(body.conversation())
        deltas = front.answer(cue, body.sampling(front.sampling), body.best_of)
        return await respond(CHAT_COMPLETION, body, spec.model_name, len(cue.prompt.token_ids), deltas)

    return router


async def _in_turn(engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> Deltas:
    for number, prompt in enumerate(prompts):
        async with aclosing(engine.generate(prompt, sampling)) as deltas:
            async for delta in deltas:
                yield replace(delta, index=number * sampling.n + delta.index)
