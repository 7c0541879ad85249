"""What every request passes first: its key or origin, the size limit, the bounded queue, a watch for disconnects."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.serving.http.bodies import error_response, failed_stream_end, read_bytes
from greenroom.serving.metrics import Metrics

FROM_ANOTHER_SITE = "This request comes from another site's page, so it is refused."
_RETRY_AFTER_SECONDS = 2


@dataclass(eq=False)
class AdmissionMiddleware:
    app: ASGIApp
    api_key: str | None = field(repr=False)
    max_requests: int
    metrics: Metrics
    open_paths: Collection[str]
    _in_flight: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return

        has_begun = False

        async def send_counted(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            if not self.api_key:
                _refuse_web_pages(scope)
            elif scope["path"] not in self.open_paths:
                _check_key(Headers(scope=scope), self.api_key)
            if scope["method"] == "POST":
                await self._admit(scope, await read_bytes(Request(scope, receive)), receive, send_counted)
            else:
                await self.app(scope, receive, send)
        except HTTPException as refusal:
            if has_begun:
                await send(failed_stream_end(refusal.status_code, refusal.detail))
                return
            response = error_response(scope["path"], refusal.status_code, refusal.detail, refusal.headers)
            await response(scope, receive, send_counted)
        except ClientDisconnect:
            pass

    async def _admit(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        self.metrics.last_request.set_to_current_time()
        if self._in_flight >= self.max_requests:
            message = f"The service already holds {self.max_requests} requests. Try again shortly."
            raise HTTPException(429, message, {"Retry-After": str(_RETRY_AFTER_SECONDS)})
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        self._in_flight += 1
        work = asyncio.ensure_future(self.app(scope, replay.get, send))
        # After the body, the only thing left to receive is that the client has gone.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        except asyncio.CancelledError:  # By the server, when the time to drain is up.
            message = "The service stopped before it could finish this request. Send it again."
            raise HTTPException(503, message, {"Retry-After": str(_RETRY_AFTER_SECONDS)}) from None
        finally:
            self._in_flight -= 1
            work.cancel()
            gone.cancel()


def _check_key(headers: Headers, api_key: str) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    if not hmac.compare_digest(given, api_key.encode()):
        message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _refuse_web_pages(scope: Scope) -> None:
    """With no key to keep them out, any page that is open on this machine could reach loopback."""
    headers = Headers(scope=scope)
    if _is_loopback(scope["server"][0]) and not names_loopback(headers):
        raise HTTPException(
            403,
            "Without a key, a service answers only as localhost or 127.0.0.1. To reach it by another name, "
            "use the gateway with its tokens, or `greenroom serve` with GREENROOM_API_KEY.",
        )
    if is_from_another_site(headers):
        raise HTTPException(403, FROM_ANOTHER_SITE)


def is_from_another_site(headers: Headers) -> bool:
    """Browsers say where a request comes from, and pages cannot change that. Other clients send neither header."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def names_loopback(headers: Headers) -> bool:
    """Any site can point a name of its own at 127.0.0.1, and is then of the same origin."""
    try:
        return _is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def _is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
