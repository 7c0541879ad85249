"""Requests to an endpoint: timed ones for the measures, and untimed ones for its model's name or a judge's answer.

This uses aiohttp where the rest of Greenroom uses httpx, whose pool looks at every connection for
every request: with hundreds of clients, that time would pass for the server's latency.
"""

import asyncio
import logging
import os
import secrets
import time
import urllib.request
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe
from greenroom.evaluation.endpoint import (
    Answer,
    EmptyReplyError,
    Endpoint,
    NoReplyError,
    RequestResult,
    StreamReader,
    completion_answer,
    excerpt,
    service_answer,
)
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.schema import suggestion
from greenroom.storage.records.results import Failure

logger = logging.getLogger(__name__)


MAX_ANSWER_BYTES = 2**24
_CONNECT_SECONDS = 10
# Servers close idle connections after 5 s, and a request that races the close would count as failed.
_KEEPALIVE_SECONDS = 2


_SECONDS_FOR_THE_LIST = 30


class ChatClient:
    """A service is asked through `/chat`, unless the answer is to be streamed. Needs a running loop."""

    def __init__(self, endpoint: Endpoint, timeout: float, *, stream: bool) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._stream = stream
        self._uses_chat = endpoint.is_service and not stream
        self._route = endpoint.root + ("/chat" if self._uses_chat else "/v1/chat/completions")
        self._http = aiohttp.ClientSession(
            # Without a cap, no request waits for a connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers=endpoint.headers,
            proxy=_proxy_for(endpoint),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def ask(self, index: int, conversation: Conversation) -> RequestResult:
        body = conversation.model_dump() if self._uses_chat else self._completion_body(conversation)
        sent = time.perf_counter()
        failure: Failure
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http.post(self._route, json=body, allow_redirects=False) as response,
            ):
                answer = await self._read(response)
            return RequestResult(index, sent, time.perf_counter(), answer)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as cause:
            failure, error = "unreachable", _in_words(cause)
        except TimeoutError:
            failure, error = "timeout", f"no answer within {self._timeout:g} s"
        except aiohttp.ClientError as cause:
            failure, error = "dropped", _in_words(cause)
        except NoReplyError as cause:
            failure, error = "empty" if isinstance(cause, EmptyReplyError) else "bad answer", str(cause)
        return RequestResult(
            index, sent, time.perf_counter(), None, failure, self._endpoint.without_key(error)
        )

    async def aclose(self) -> None:
        await self._http.close()

    def _completion_body(self, conversation: Conversation) -> dict[str, object]:
        body: dict[str, object] = {
            "model": self._endpoint.model,
            "messages": conversation.as_chat("\n"),
            "max_tokens": self._endpoint.max_tokens,
            # Keeps even the template's opening out of the prefix cache. Other servers may refuse the key.
            "cache_salt": secrets.token_hex(8) if self._endpoint.is_service else None,
        }
        if self._stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return {key: value for key, value in body.items() if value is not None}

    async def _read(self, response: aiohttp.ClientResponse) -> Answer:
        if response.status == 200 and response.content_type == "text/event-stream":
            stream = StreamReader()
            async for piece in _pieces(response):
                stream.feed(piece, time.perf_counter())
            return stream.answer(time.perf_counter())
        body = b"".join([piece async for piece in _pieces(response)])
        if response.status != 200:
            text = self._endpoint.without_key(body.decode(errors="replace"))
            raise NoReplyError(f"HTTP {response.status}: {excerpt(text or response.reason or '')}")
        if self._uses_chat:
            return service_answer(body, response.headers.get("X-Finish-Reason"))
        return completion_answer(body)


async def _pieces(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for piece in response.content.iter_any():
        if (size := size + len(piece)) > MAX_ANSWER_BYTES:
            raise NoReplyError(f"an answer of more than {MAX_ANSWER_BYTES:,} bytes")
        yield piece


def _in_words(error: aiohttp.ClientError) -> str:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return excerpt(describe(cause))


def _proxy_for(endpoint: Endpoint) -> str | None:
    url = urlsplit(endpoint.root)
    if endpoint.is_on_this_machine or urllib.request.proxy_bypass(url.netloc):
        return None
    return urllib.request.getproxies().get(url.scheme)


class RefusedError(GreenroomError):
    """The server is there, and will not take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def connect(endpoint: Endpoint, timeout: float) -> httpx.Client:
    return httpx.Client(headers=endpoint.headers, timeout=timeout, trust_env=not endpoint.is_on_this_machine)


def call(client: httpx.Client, endpoint: Endpoint, route: str, body: object = None) -> Any:
    url = f"{endpoint.root}/{route}"
    try:
        response = client.get(url) if body is None else client.post(url, json=body)
    except httpx.HTTPError as error:
        cause = endpoint.without_key(str(error)) or type(error).__name__
        raise TransientError(f"{url} does not answer ({cause}). Check the URL and the server.") from None
    answer = f"{url} answered {response.status_code}: {excerpt(endpoint.without_key(response.text))}"
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS or response.is_server_error:
        wait = response.headers.get("retry-after", "")
        raise TransientError(answer, float(wait) if wait.isdecimal() else None)
    if not response.is_success:
        raise RefusedError(answer, response.status_code)
    try:
        return response.json()
    except (ValueError, RecursionError):
        raise RefusedError(f"{answer}, which is not JSON", response.status_code) from None


def with_model(endpoint: Endpoint, *, how_to_name: str, how_to_unlock: str) -> Endpoint:
    """The same endpoint with a model that the server has: the one named, or else its first."""
    try:
        with connect(endpoint, _SECONDS_FOR_THE_LIST) as client:
            listed = [str(card["id"]) for card in call(client, endpoint, "v1/models")["data"]]
    except RefusedError as error:
        if error.status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise BadInputError(f"{error}. Give its key with {how_to_unlock}.") from None
        listed = []
    except (LookupError, TypeError):
        listed = []
    if not endpoint.model and not listed:
        raise BadInputError(
            f"{endpoint.root}/v1/models lists no model. Check the URL, or name the model with {how_to_name}."
        )
    if endpoint.model and listed and endpoint.model not in listed:
        hint = suggestion(endpoint.model, listed[:50])
        logger.warning("%s does not list the model %r. %s", endpoint.root, endpoint.model, hint)
    return replace(endpoint, model=endpoint.model or listed[0])
