"""Requests to an endpoint: timed ones for the measures, and untimed ones for its model's name or a judge's answer."""

import logging
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import httpx

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.evaluation.endpoint import (
    Answer,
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
from greenroom.system.http import HttpClient, NoAnswerError, Response, proxy_for

logger = logging.getLogger(__name__)

_MAX_ANSWER_BYTES = 2**24
_CONNECT_SECONDS = 10
# Servers close idle connections after 5 s, and a request that races the close would count as failed.
_KEEPALIVE_SECONDS = 2
_SECONDS_FOR_THE_LIST = 30


class RefusedError(GreenroomError):
    """The server is there, and will not take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ChatClient:
    """A service is asked through `/chat`, unless the answer is to be streamed. Needs a running loop."""

    def __init__(self, endpoint: Endpoint, timeout: float, *, stream: bool) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._stream = stream
        self._uses_chat = endpoint.is_service and not stream
        self._route = endpoint.root + ("/chat" if self._uses_chat else "/v1/chat/completions")
        self._http = HttpClient(
            connect_seconds=_CONNECT_SECONDS,
            keepalive_seconds=_KEEPALIVE_SECONDS,
            proxy=proxy_for(endpoint.root),
        )

    async def ask(self, index: int, conversation: Conversation) -> RequestResult:
        body = conversation.model_dump() if self._uses_chat else self._completion_body(conversation)
        sent = time.perf_counter()
        failure: Failure
        try:
            async with self._http.request(
                self._route, body, key=self._endpoint.api_key, timeout=self._timeout
            ) as response:
                answer = await self._read(response)
            return RequestResult(index, sent, time.perf_counter(), answer)
        except NoAnswerError as cause:
            failure = cause.kind
            error = f"no answer within {self._timeout:g} s" if failure == "timeout" else excerpt(str(cause))
        except NoReplyError as cause:
            failure, error = cause.failure, str(cause)
        error = self._endpoint.without_key(error)
        return RequestResult(index, sent, time.perf_counter(), None, failure, error)

    async def aclose(self) -> None:
        await self._http.aclose()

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

    async def _read(self, response: Response) -> Answer:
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


def connect(endpoint: Endpoint, timeout: float) -> httpx.Client:
    """For `call`, which is for code that is not asynchronous."""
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


async def _pieces(response: Response) -> AsyncIterator[bytes]:
    size = 0
    async for piece in response.content.iter_any():
        if (size := size + len(piece)) > _MAX_ANSWER_BYTES:
            raise NoReplyError(f"an answer of more than {_MAX_ANSWER_BYTES:,} bytes")
        yield piece
