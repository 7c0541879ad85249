"""An error as its caller expects it: a page for a browser, and JSON in the route's own shape for a program."""

from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.routing.errors import RouteError
from greenroom.serving.http.errors import error_response
from greenroom.web.rendering import render

_API = ("/models/", "/v1/", "/battles", "/hooks/")


async def refuse(request: Request, error: Exception) -> Response:
    status, message, headers = explain(error)
    path = request.scope["path"]
    if path.startswith(_API) or "text/html" not in request.headers.get("accept", ""):
        return error_response(path, status, message, headers)
    if status == 401:
        wanted = f"{path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return RedirectResponse(f"/login?{urlencode({'next': wanted})}", 303)
    return render(request, "error.html", status=status, message=message)


def explain(error: Exception) -> tuple[int, str, dict[str, str]]:
    """Status, message and headers."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, dict(error.headers or {})
    if isinstance(error, RouteError):
        return error.status, str(error), {"Retry-After": error.retry_after} if error.retry_after else {}
    if isinstance(error, TransientError):
        return 503, str(error), {"Retry-After": "5"}
    if isinstance(error, GreenroomError):
        return 400 if isinstance(error, BadInputError) else 500, str(error), {}
    return 500, f"The gateway failed ({type(error).__name__}). Its log has the details.", {}
