"""Deltas as OpenAI's replies: one JSON object, or a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from greenroom.errors import GreenroomError
from greenroom.serving.engine import Delta, Deltas, collect
from greenroom.serving.http.errors import failed_stream_end, status_of
from greenroom.serving.http.openai_bodies import Body

Json = dict[str, object]


@dataclass(frozen=True)
class Shape:
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], Json]
    # From a piece of text, and whether it is its choice's first.
    chunk: Callable[[str, bool], Json]


COMPLETION = Shape(
    "cmpl", "text_completion", "text_completion", lambda text: {"text": text}, lambda text, _: {"text": text}
)
CHAT_COMPLETION = Shape(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    lambda text, first: {"delta": {"role": "assistant", "content": text} if first else {"content": text}},
)


async def respond(shape: Shape, body: Body, model: str, prompt_tokens: int, deltas: Deltas) -> Response:
    head: Json = {"id": f"{shape.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    if body.stream:
        head["object"] = shape.chunk_object
        return _EventStream(_chunks(shape, head, prompt_tokens, deltas, body.stream_options.include_usage))
    wholes = await collect(deltas)
    choices = [_choice(whole, shape.whole(whole.text)) for whole in wholes]
    usage = _usage(prompt_tokens, sum(whole.tokens for whole in wholes))
    return JSONResponse({**head, "object": shape.whole_object, "choices": choices, "usage": usage})


async def _chunks(
    shape: Shape, head: Json, prompt_tokens: int, deltas: Deltas, with_usage: bool | None
) -> AsyncGenerator[Json, None]:
    tokens = 0
    begun: set[int] = set()
    async with aclosing(deltas):
        async for delta in deltas:
            tokens += delta.tokens
            if delta.text or delta.finish_reason:
                yield {**head, "choices": [_choice(delta, shape.chunk(delta.text, delta.index not in begun))]}
                begun.add(delta.index)
    if with_usage:
        yield {**head, "choices": [], "usage": _usage(prompt_tokens, tokens)}


def _choice(delta: Delta, content: Json) -> Json:
    return {"index": delta.index, **content, "logprobs": None, "finish_reason": delta.finish_reason}


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _EventStream(Response):
    """Sends its status with the first event, so that a request which the engine refuses still gets a 4xx."""

    def __init__(self, events: AsyncGenerator[Json, None]) -> None:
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
