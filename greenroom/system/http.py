"""The asynchronous HTTP client: of the profiler, the gateway, and a service that asks another server.

It is aiohttp's, because httpx's pool looks at every connection for every request. With hundreds of clients, that
time would pass for the server's latency.
"""

import asyncio
import json
import os
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Literal
from urllib.parse import urlsplit

import aiohttp

from greenroom.errors import describe
from greenroom.formats.urls import is_on_this_machine

Response = aiohttp.ClientResponse


class NoAnswerError(Exception):
    """A request got no whole answer. Each caller puts that in its own words."""

    def __init__(self, kind: Literal["unreachable", "timeout", "dropped"], cause: Exception) -> None:
        cause = cause.os_error if isinstance(cause, aiohttp.ClientConnectorError) else cause
        errno = cause.errno if isinstance(cause, ConnectionError) else None
        super().__init__(os.strerror(errno) if errno else describe(cause))
        self.kind = kind


class HttpClient:
    """It belongs to the running event loop. It follows no redirect, and keeps no cookie."""

    def __init__(
        self,
        *,
        connect_seconds: float,
        keepalive_seconds: float,
        proxy: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        # Not the session's, which aiohttp would also send to a proxy.
        self._headers = headers or {}
        self._connect_seconds = connect_seconds
        self._session = aiohttp.ClientSession(
            # Without a cap, no request waits for a connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy,
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def request(
        self,
        url: str,
        body: object = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        read_timeout: float | None = None,
    ) -> AsyncIterator[Response]:
        """A POST of JSON, or without a body a GET. `timeout` bounds the whole, and `read_timeout` each silence.

        Leaving early closes the connection, which is how a server learns that it can stop.
        """
        method, data, headers = "GET", None, dict(self._headers)
        if key:
            headers["Authorization"] = f"Bearer {key}"
        if body is not None:
            method, headers["Content-Type"] = "POST", "application/json"
            # With escapes and spaces, a body that was within the gateway's limit could be over the service's.
            data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        limits = aiohttp.ClientTimeout(sock_connect=self._connect_seconds, sock_read=read_timeout)
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    method, url, data=data, headers=headers, timeout=limits, allow_redirects=False
                ) as response,
            ):
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NoAnswerError("unreachable", error) from error
        except TimeoutError as error:
            raise NoAnswerError("timeout", error) from error
        except aiohttp.ClientError as error:
            raise NoAnswerError("dropped", error) from error


def proxy_for(url: str) -> str | None:
    """The one that the environment names. A server on this machine has none."""
    parts = urlsplit(url)
    if is_on_this_machine(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def error_message(body: bytes, most: int | None = 300) -> str:
    """What an answer gives as its error: an object in OpenAI's, in a list in Gemini's, and text in others'."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        answer = json.loads(body)
        answer = answer[0] if isinstance(answer, list) else answer
        error = answer.get("error", answer)
        return str(error["message"] if isinstance(error, dict) else error)
    return body[:most].decode(errors="replace")
