"""`/chat`, `/reward`, `/logprobs`, and KServe's V1 protocol."""

import asyncio
from dataclasses import asdict, replace

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from greenroom.conversations.conversation import Conversation, Message
from greenroom.schema import Value
from greenroom.serving.engine import Delta, collect
from greenroom.serving.front import Cue
from greenroom.serving.http.reading import MAX_PROMPTS, CacheSalt, check_model, read_body
from greenroom.serving.service import Service


class _ChatBody(Conversation):
    # Needed here, so that a body meant for another route is refused and not taken for an empty chat.
    chat_history: tuple[Message, ...] = Field(fail_fast=True)
    seed: int | None = None
    cache_salt: CacheSalt | None = None


class _LogprobsBody(Conversation):
    reply: str = Field(min_length=1, max_length=4096)


class _PredictBody(Value):
    instances: list[str] = Field(max_length=MAX_PROMPTS)


class _RewardBody(Value):
    context: str
    candidates: list[str] = Field(min_length=1, max_length=128)


def chat_routes(service: Service) -> APIRouter:
    router, front, spec = APIRouter(), service.front, service.spec

    async def reply(cue: Cue, seed: int | None = None, cache_salt: str | None = None) -> Delta:
        (best,) = await collect(front.answer(cue, replace(front.sampling, seed=seed, cache_salt=cache_salt)))
        return best

    @router.post("/chat")
    async def chat(request: Request, response: Response) -> dict[str, str]:
        body = await read_body(request, _ChatBody)
        cue = await front.prepare(body)
        best = await reply(cue, body.seed, body.cache_salt)
        response.headers["X-Finish-Reason"] = str(best.finish_reason)
        return {
            "model_input": cue.prompt.text,
            "reward_input": cue.reward_input,
            "model_output": best.text,
            "model_name": spec.model_name,
        }

    @router.post("/reward")
    async def reward(request: Request) -> dict[str, list[float]]:
        body = await read_body(request, _RewardBody)
        if service.reward is None:
            raise HTTPException(
                409, "This service has no reward model: its best_of is 1, or its temperature 0."
            )
        return {"scores": await service.reward.score(body.context, body.candidates)}

    @router.post("/logprobs")
    async def logprobs(request: Request) -> dict[str, list[dict[str, object]]]:
        body = await read_body(request, _LogprobsBody)
        predictions = await front.predict(await front.prepare(body), body.reply)
        return {"tokens": [asdict(prediction) for prediction in predictions]}

    @router.post("/v1/models/{name:path}:predict")
    async def predict(name: str, request: Request) -> dict[str, list[str]]:
        check_model(spec, name)
        body = await read_body(request, _PredictBody)
        cues = [await front.prepare_text(text) for text in body.instances]
        replies = [asyncio.create_task(reply(cue)) for cue in cues]
        try:
            return {"predictions": [best.text for best in await asyncio.gather(*replies)]}
        finally:  # If one has failed, nobody is waiting for the rest.
            for task in replies:
                task.cancel()

    return router
