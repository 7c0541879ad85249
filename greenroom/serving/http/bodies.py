"""Reading what a request asks for, and answering an error in the shape that its client expects."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import from_json
from starlette.types import Message

from greenroom.errors import BadInputError, TransientError
from greenroom.formats.schema import M, parse
from greenroom.serving.spec import ServiceSpec

MAX_BODY_BYTES = 2**20
MAX_PROMPTS = 64
_OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}

CacheSalt = Annotated[str, Field(min_length=1, max_length=128)]


async def read_bytes(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less.")
    return bytes(body)


def json_in(body: bytes) -> Any:
    """Whatever its content type says."""
    try:
        # Unlike the standard parser, this one refuses deep nesting and halves of surrogate pairs.
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise BadInputError(f"The body is not valid JSON in UTF-8: {error}.") from None


async def read_body(request: Request, shape: type[M]) -> M:
    return parse(shape, json_in(await request.body()), "The request")


def check_model(spec: ServiceSpec, name: str | None) -> None:
    if name and name not in (spec.model_name, *spec.aliases):
        raise HTTPException(404, f"There is no model {name!r:.200} here. Ask for {spec.model_name!r}.")


def model_card(name: str, created: float) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "greenroom"}


def status_of(error: Exception) -> int:
    return 400 if isinstance(error, BadInputError) else 503 if isinstance(error, TransientError) else 500


def error_response(
    path: str, status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    is_openai = path.startswith("/v1/") and not path.startswith("/v1/models/")
    return JSONResponse(_openai_error(status, message) if is_openai else {"error": message}, status, headers)


def failed_stream_end(status: int, message: str) -> Message:
    """For a stream whose own status has been sent already."""
    events = f"data: {json.dumps(_openai_error(status, message))}\n\ndata: [DONE]\n\n"
    return {"type": "http.response.body", "body": events.encode()}


def _openai_error(status: int, message: str) -> dict[str, object]:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
