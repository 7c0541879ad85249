"""Pooled connections to the services, with every failure put as a RouteError."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from greenroom.formats.urls import key_in
from greenroom.routing.route import RouteError, Upstream
from greenroom.system.http import HttpClient, NoAnswerError, Response, error_message

Json = dict[str, Any]

_CONNECT_SECONDS = 3
_HEALTH_SECONDS = 5
# Shorter than a service keeps an idle connection, so that we never reuse one just as it is closed.
_KEEPALIVE_SECONDS = 30


class Connections:
    """There is no limit on their number: each service bounds its own queue."""

    def __init__(self) -> None:
        self._key = key_in("GREENROOM_API_KEY")
        self._http = HttpClient(connect_seconds=_CONNECT_SECONDS, keepalive_seconds=_KEEPALIVE_SECONDS)

    async def close(self) -> None:
        await self._http.aclose()

    async def check_health(self, upstream: Upstream) -> None:
        with suppress(NoAnswerError):
            async with self._http.request(f"{upstream.url}/health", timeout=_HEALTH_SECONDS) as response:
                if response.status == 200:
                    return
        raise RouteError(503, f"{upstream.submission_id} is not ready: its service fails its health check.")

    async def post(self, upstream: Upstream, path: str, body: Json, seconds: float, expected: str) -> Json:
        """`expected` is a key that the reply must have."""
        async with self._open(upstream, path, body, seconds, is_stream=False) as response:
            content = await response.read()
        with suppress(ValueError):
            if isinstance(reply := json.loads(content), dict) and expected in reply:
                return reply
        raise RouteError(502, f"{upstream.submission_id} answered with no {expected}: {content[:200]!r}")

    async def stream(
        self, upstream: Upstream, path: str, body: Json, seconds: float
    ) -> AsyncGenerator[bytes]:
        """Whole server-sent events. `seconds` bounds each silence. Closing it frees the service's slot."""
        async with self._open(upstream, path, body, seconds, is_stream=True) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                events, end, rest = (rest + chunk).rpartition(b"\n\n")
                if end:
                    yield events + end

    @asynccontextmanager
    async def _open(
        self, upstream: Upstream, path: str, body: Json, seconds: float, *, is_stream: bool
    ) -> AsyncIterator[Response]:
        limit = {"read_timeout" if is_stream else "timeout": seconds}
        try:
            async with self._http.request(upstream.url + path, body, key=self._key, **limit) as response:
                if response.status != 200:
                    raise await _refusal(upstream.submission_id, response)
                yield response
        except NoAnswerError as error:
            raise _no_answer(upstream.submission_id, error, seconds) from error


async def _refusal(name: str, response: Response) -> RouteError:
    cause = error_message(await response.read()) or "it gave no reason."
    if response.status == 401:
        cause = "its GREENROOM_API_KEY is not the gateway's. Restart whichever has the old one."
    # The caller can correct a bad request, or wait. Anything else is between us and the service.
    status = response.status if response.status in (400, 413, 422, 429) else 502
    retry_after = response.headers.get("Retry-After")
    return RouteError(status, f"{name} answered {response.status}: {cause}", retry_after)


def _no_answer(name: str, error: NoAnswerError, seconds: float) -> RouteError:
    if error.kind == "unreachable":
        return RouteError(
            502,
            f"{name} cannot be reached: its service takes no connection. "
            f"If it has stopped, start it with: greenroom activate {name}",
        )
    if error.kind == "timeout":
        return RouteError(504, f"{name} did not answer within {seconds:g} s (arena.request_timeout).")
    return RouteError(502, f"{name} broke off its answer ({type(error.__cause__).__name__}).")
