"""A server that a service depends on, with its failures sorted into bad input and outages."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe

_CONNECT_SECONDS = 10
# A busy engine keeps a request waiting for its first token, but not for this long.
_SILENT_SECONDS = 600
_OUTAGES = (408, 429, 500, 502, 503, 504)


class RemoteServer:
    def __init__(self, role: str, url: str, key_variable: str) -> None:
        self.name = f"The {role} at {url}"
        self._key_variable = key_variable
        host = _host_of(url, role)
        key = os.environ.get(key_variable, "").strip()
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # No connection is kept: vLLM closes an idle one after 5 s, and a request could race the close.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(_SILENT_SECONDS, connect=_CONNECT_SECONDS),
            trust_env=host not in ("127.0.0.1", "::1", "localhost"),
        )

    @asynccontextmanager
    async def stream(self, method: str, url: str, body: object = None) -> AsyncIterator[httpx.Response]:
        """Leaving early closes the connection, which is how a server learns that it can stop."""
        try:
            async with self._http.stream(method, url, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise TransientError(f"{self.name} does not answer ({describe(error)}).") from error

    async def read(self, method: str, url: str, body: object = None) -> bytes:
        async with self.stream(method, url, body) as response:
            return await response.aread()

    def _refusal(self, response: httpx.Response) -> GreenroomError:
        said: Any = response.text
        with suppress(ValueError, TypeError, KeyError):
            said = message_in(response.json()["error"])
        status, text = response.status_code, f"{self.name} answered {response.status_code}: {said:.300}"
        if status in (401, 403):
            return GreenroomError(f"{self.name} answered {status}. Set {self._key_variable} to its key.")
        if status in (400, 413, 422):
            return BadInputError(text)
        return TransientError(text) if status in _OUTAGES else GreenroomError(text)


def _host_of(url: str, role: str) -> str:
    with suppress(httpx.InvalidURL):
        if (parts := httpx.URL(url)).scheme in ("http", "https") and parts.host and not parts.userinfo:
            return parts.host
    raise BadInputError(f"The {role}'s URL should read like http://HOST:PORT, with no password in it.")


def message_in(error: object) -> str:
    """OpenAI's error is an object, and other servers' is text."""
    return str(error.get("message", error) if isinstance(error, dict) else error)
