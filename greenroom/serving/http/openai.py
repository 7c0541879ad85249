"""OpenAI's routes: completions from the bare engine, chat completions through the chat front."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from greenroom.errors import GreenroomError
from greenroom.serving.engine import Delta, Deltas, Engine, Sampling, collect
from greenroom.serving.http.bodies import check_model, failed_stream_end, model_card, read_body, status_of
from greenroom.serving.http.openai_bodies import Body, ChatCompletionBody, CompletionBody
from greenroom.serving.service import Service

_Json = dict[str, object]


@dataclass(frozen=True)
class _ResponseFormat:
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], _Json]
    # From a piece of text, and whether it is its choice's first.
    chunk: Callable[[str, bool], _Json]


_COMPLETION = _ResponseFormat(
    "cmpl", "text_completion", "text_completion", lambda text: {"text": text}, lambda text, _: {"text": text}
)
_CHAT_COMPLETION = _ResponseFormat(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    lambda text, first: {"delta": {"role": "assistant", "content": text} if first else {"content": text}},
)


def openai_routes(service: Service) -> APIRouter:
    router, front, spec = APIRouter(), service.front, service.spec
    card = model_card(spec.model_name, time.time())

    @router.get("/v1/models")
    async def models() -> _Json:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> _Json:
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
        return await _respond(_COMPLETION, body, spec.model_name, sum(map(len, prompts)), deltas)

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatCompletionBody)
        check_model(spec, body.model)
        prepared = await front.prepare(body.conversation())
        deltas = front.answer(prepared, body.sampling(front.sampling), body.best_of)
        return await _respond(_CHAT_COMPLETION, body, spec.model_name, len(prepared.prompt.token_ids), deltas)

    return router


async def _in_turn(engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> Deltas:
    for number, prompt in enumerate(prompts):
        async with aclosing(engine.generate(prompt, sampling)) as deltas:
            async for delta in deltas:
                yield replace(delta, index=number * sampling.n + delta.index)


async def _respond(
    form: _ResponseFormat, body: Body, model: str, prompt_tokens: int, deltas: Deltas
) -> Response:
    head: _Json = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    if body.stream:
        head["object"] = form.chunk_object
        return _EventStream(_chunks(form, head, prompt_tokens, deltas, body.stream_options.include_usage))
    wholes = await collect(deltas)
    choices = [_choice(whole, form.whole(whole.text)) for whole in wholes]
    usage = _usage(prompt_tokens, sum(whole.tokens for whole in wholes))
    return JSONResponse({**head, "object": form.whole_object, "choices": choices, "usage": usage})


async def _chunks(
    form: _ResponseFormat, head: _Json, prompt_tokens: int, deltas: Deltas, with_usage: bool | None
) -> AsyncGenerator[_Json, None]:
    tokens = 0
    begun: set[int] = set()
    async with aclosing(deltas):
        async for delta in deltas:
            tokens += delta.tokens
            if delta.text or delta.finish_reason:
                yield {**head, "choices": [_choice(delta, form.chunk(delta.text, delta.index not in begun))]}
                begun.add(delta.index)
    if with_usage:
        yield {**head, "choices": [], "usage": _usage(prompt_tokens, tokens)}


def _choice(delta: Delta, content: _Json) -> _Json:
    return {"index": delta.index, **content, "logprobs": None, "finish_reason": delta.finish_reason}


def _usage(prompt: int, completion: int) -> _Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _EventStream(Response):
    """Sends its status with the first event, so that a request which the engine refuses still gets a 4xx."""

    def __init__(self, events: AsyncGenerator[_Json, None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: str, *, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more}
            )

        async with aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_event(json.dumps(first))
            try:
                async for event in events:
                    await send_event(json.dumps(event))
            except GreenroomError as error:
                await send(failed_stream_end(status_of(error), str(error)))
            else:
                await send_event("[DONE]", more=False)
