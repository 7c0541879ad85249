"""Errors in the shape that each route's clients expect."""

import json
from collections.abc import Mapping

from fastapi.responses import JSONResponse
from starlette.types import Message

from greenroom.errors import BadInputError, TransientError

_OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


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
