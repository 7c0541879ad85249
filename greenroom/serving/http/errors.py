"""Errors in the shape that each route's clients expect."""

from collections.abc import Mapping

from fastapi.responses import JSONResponse

_OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_response(
    path: str, status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    is_openai = path.startswith("/v1/") and not path.startswith("/v1/models/")
    return JSONResponse(openai_error(status, message) if is_openai else {"error": message}, status, headers)


def openai_error(status: int, message: str) -> dict[str, object]:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
