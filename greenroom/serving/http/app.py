"""A service's routes as one application: `/chat`, `/reward`, `/logprobs`, KServe's V1 protocol and OpenAI's."""

import asyncio
import math
from dataclasses import asdict, replace

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field, field_validator
from starlette.exceptions import HTTPException

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe
from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.formats.schema import FrozenModel
from greenroom.serving.engine import Delta
from greenroom.serving.front import PreparedChat, Service, sampling_of
from greenroom.serving.http import bodies
from greenroom.serving.http.admission import AdmissionMiddleware
from greenroom.serving.http.openai import openai_routes
from greenroom.serving.metrics import STALL_SECONDS, StallWatch
from greenroom.submission.generation import Generation, GenerationParams


class _ChatBody(Conversation):
    # Needed here, so that a body meant for another route is refused and not taken for an empty chat.
    chat_history: tuple[Message, ...] = Field(fail_fast=True)
    seed: int | None = None
    cache_salt: bodies.CacheSalt | None = None
    with_losing_candidates: bool = False
    # Those that it names take the place of the service's own.
    generation_params: GenerationParams = GenerationParams()

    @field_validator("generation_params", mode="before")
    @classmethod
    def _count_first(cls, given: object) -> object:
        """pydantic would first word a refusal for every item, while all other requests wait."""
        values = given.values() if isinstance(given, dict) else ()
        if any(isinstance(value, list) and len(value) > 64 for value in values):
            raise ValueError("a list may have up to 64 items.")
        return given

    def generation(self, own: Generation) -> Generation:
        given = self.generation_params.model_dump(exclude_unset=True, exclude_none=True)
        if "max_input_tokens" in given:
            raise BadInputError("max_input_tokens is fixed when a service starts. Leave it out.")
        if any(len(stop) > 1024 for stop in given.get("stopping_words", ())):
            raise BadInputError("Each of stopping_words may have up to 1,024 characters.")
        return own.model_copy(update=given)


class _LogprobsBody(Conversation):
    reply: str = Field(min_length=1, max_length=4096)


class _PredictBody(FrozenModel):
    instances: list[str] = Field(max_length=bodies.MAX_PROMPTS)


class _RewardBody(FrozenModel):
    context: str
    candidates: list[str] = Field(min_length=1, max_length=128)


def create_app(
    service: Service, api_key: str | None, *, has_open_metrics: bool = False
) -> AdmissionMiddleware:
    app = FastAPI(openapi_url=None)
    app.include_router(_chat_routes(service))
    app.include_router(openai_routes(service))
    for kind in (HTTPException, GreenroomError, Exception):
        app.add_exception_handler(kind, _refuse)

    watch = StallWatch(service.metrics)

    @app.get("/health")
    async def health() -> dict[str, object]:
        if watch.is_stalled():
            raise HTTPException(
                503, f"The engine has had prompts for {STALL_SECONDS} s, and has written nothing."
            )
        return {"status": "ok", "gpu_counts": service.gpu_counts}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    open_paths = ("/health", "/metrics") if has_open_metrics else ("/health",)
    return AdmissionMiddleware(app, api_key, service.spec.max_requests, service.metrics, open_paths)


def _chat_routes(service: Service) -> APIRouter:
    router, front, spec = APIRouter(), service.front, service.spec

    async def candidates(
        prepared: PreparedChat,
        generation: Generation = spec.generation,
        seed: int | None = None,
        cache_salt: str | None = None,
    ) -> list[Delta]:
        sampling = replace(sampling_of(generation), seed=seed, cache_salt=cache_salt)
        return await front.candidates(prepared, sampling, generation.best_of)

    @router.post("/chat")
    async def chat(request: Request, response: Response) -> dict[str, str | list[str]]:
        body = await bodies.read_body(request, _ChatBody)
        prepared = await front.prepare(body)
        best, *losers = await candidates(
            prepared, body.generation(spec.generation), body.seed, body.cache_salt
        )
        response.headers["X-Finish-Reason"] = str(best.finish_reason)
        return {
            "model_input": prepared.prompt.text,
            "reward_input": prepared.reward_input,
            "model_output": best.text,
            "model_name": spec.model_name,
            **({"losing_candidates": [each.text for each in losers]} if body.with_losing_candidates else {}),
        }

    @router.post("/reward")
    async def reward(request: Request) -> dict[str, list[float]]:
        body = await bodies.read_body(request, _RewardBody)
        if service.reward is None:
            raise HTTPException(
                409, "This service has no reward model: its best_of is 1, or its temperature 0."
            )
        return {"scores": await service.reward.score(body.context, body.candidates)}

    @router.post("/logprobs")
    async def logprobs(request: Request) -> dict[str, list[dict[str, object]]]:
        body = await bodies.read_body(request, _LogprobsBody)
        predictions = await front.predict(await front.prepare(body), body.reply)
        return {"tokens": [asdict(prediction) for prediction in predictions]}

    @router.post("/v1/models/{name:path}:predict")
    async def predict(name: str, request: Request) -> dict[str, list[str]]:
        bodies.check_model(spec, name)
        body = await bodies.read_body(request, _PredictBody)
        chats = [await front.prepare_text(text) for text in body.instances]
        replies = [asyncio.create_task(candidates(prepared)) for prepared in chats]
        try:
            return {"predictions": [best.text for best, *_ in await asyncio.gather(*replies)]}
        finally:  # If one has failed, nobody is waiting for the rest.
            for task in replies:
                task.cancel()

    return router


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return bodies.error_response(path, error.status_code, error.detail, error.headers)
    wait = error.retry_after if isinstance(error, TransientError) else None
    headers = None if wait is None else {"Retry-After": str(math.ceil(wait))}
    return bodies.error_response(path, bodies.status_of(error), describe(error), headers)
