"""Pooled connections to the services, with every failure put as a RouteError."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp

from greenroom.formats.urls import key_in
from greenroom.routing.route import RouteError, Upstream

Json = dict[str, Any]

_CONNECT_SECONDS = 3
_HEALTH_SECONDS = 5
# Shorter than a service keeps an idle connection, so that we never reuse one just as it is closed.
_KEEP_ALIVE_SECONDS = 30


class Connections:
    """On aiohttp, whose pool stays fast with hundreds of requests in flight. Each service bounds its own queue."""

    def __init__(self) -> None:
        self._headers = {"Content-Type": "application/json"}
        if key := key_in("GREENROOM_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key}"
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def close(self) -> None:
        await self._session.close()

    async def check_health(self, upstream: Upstream) -> None:
        timeout = aiohttp.ClientTimeout(total=_HEALTH_SECONDS)
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._session.get(
                f"{upstream.url}/health", timeout=timeout, allow_redirects=False
            ) as response:
                if response.status == 200:
                    return
        raise RouteError(503, f"{upstream.submission_id} is not ready: its service fails its health check.")

    async def post(self, upstream: Upstream, path: str, body: Json, seconds: float, expected: str) -> Json:
        """`expected` is a key that the reply must have."""
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        with _naming(upstream, seconds):
            async with await self._open(upstream, path, body, timeout) as response:
                content = await response.read()
        with suppress(ValueError):
            if isinstance(reply := json.loads(content), dict) and expected in reply:
                return reply
        raise RouteError(502, f"{upstream.submission_id} answered with no {expected}: {content[:200]!r}")

    async def stream(
        self, upstream: Upstream, path: str, body: Json, seconds: float
    ) -> AsyncGenerator[bytes]:
        """Whole server-sent events. `seconds` bounds each silence. Closing it frees the service's slot."""
        timeout = aiohttp.ClientTimeout(sock_read=seconds, sock_connect=_CONNECT_SECONDS)
        with _naming(upstream, seconds):
            async with await self._open(upstream, path, body, timeout) as response:
                rest = b""
                async for chunk in response.content.iter_any():
                    events, end, rest = (rest + chunk).rpartition(b"\n\n")
                    if end:
                        yield events + end

    async def _open(
        self, upstream: Upstream, path: str, body: Json, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        url = upstream.url + path
        # With escapes and spaces, a body that was within the limit here could be over it at the service.
        data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        response = await self._session.post(
            url, data=data, headers=self._headers, timeout=timeout, allow_redirects=False
        )
        if response.status == 200:
            return response
        async with response:
            cause = _cause(await response.read())
        if response.status == 401:
            cause = "its GREENROOM_API_KEY is not the gateway's. Restart whichever has the old one."
        # The caller can mend a bad request, or wait. Anything else is between us and the service.
        status = response.status if response.status in (400, 413, 422, 429) else 502
        message = f"{upstream.submission_id} answered {response.status}: {cause}"
        raise RouteError(status, message, response.headers.get("Retry-After"))


@contextmanager
def _naming(upstream: Upstream, seconds: float) -> Iterator[None]:
    name = upstream.submission_id
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise RouteError(
            502,
            f"{name} cannot be reached: its service takes no connection. "
            f"If it has stopped, start it with: greenroom activate {name}",
        ) from error
    except TimeoutError as error:
        raise RouteError(
            504, f"{name} did not answer within {seconds:g} s (arena.request_timeout)."
        ) from error
    except aiohttp.ClientError as error:
        raise RouteError(502, f"{name} broke off its answer ({type(error).__name__}).") from error


def _cause(content: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        error = json.loads(content)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    return content[:300].decode(errors="replace") or "it gave no reason."
