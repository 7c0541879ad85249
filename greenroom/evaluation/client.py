"""Requests to an endpoint: timed ones for the measures, and untimed ones for its model's name or a judge's answer."""

import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import httpx

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.evaluation.backoff import Backoff, BusyError
from greenroom.evaluation.completions import (
    StreamReader,
    change_asked_for,
    completion_answer,
    completion_body,
)
from greenroom.evaluation.endpoint import (
    Answer,
    Endpoint,
    NoReplyError,
    RequestResult,
    excerpt,
    service_answer,
)
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.schema import suggestion
from greenroom.storage.records.results import Failure
from greenroom.system.http import HttpClient, NoAnswerError, Response, error_message, proxy_for
from greenroom.system.waiting import Deadline, retry_after

logger = logging.getLogger(__name__)

_MAX_ANSWER_BYTES = 2**24
_CONNECT_SECONDS = 10
# Servers close idle connections after 5 s, and a request that races the close would count as failed.
_KEEPALIVE_SECONDS = 2
_SECONDS_FOR_THE_LIST = 30
_SECONDS_TO_FIND_THE_MODEL = 300
_SECONDS_OF_A_NAP = 0.05
_CHAT = "v1/chat/completions"
# Anthropic's, for "overloaded".
_OVERLOADED = 529
_LOCKED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
# Such as Gemini's `/v1beta/openai`, or Azure's. Other roots have their routes under `/v1`, as a rule.
_ROOT_WITH_A_VERSION = re.compile(r"/v\d\w*(/openai)?$|/openai/deployments/|\?")
_STILL_THINKING = "the limit of tokens came before the model's thoughts had ended"
# OpenAI answers so with status 400, in place of a reply that is cut off.
_NO_ROOM_FOR_A_REPLY = "max_tokens or model output limit was reached"


class RefusedError(GreenroomError):
    """The server is there, and will not take this request."""

    def __init__(self, message: str, status: int, body: str = "") -> None:
        super().__init__(message)
        self.status, self.body = status, body


class _StatusError(NoReplyError):
    def __init__(self, response: Response, text: str) -> None:
        super().__init__(f"HTTP {response.status}: {error_message(text.encode()) or response.reason or ''}")
        self.status, self.text = response.status, text
        self.busy = _busy(excerpt(str(self)), response.status, response.headers, text)


class ChatClient:
    """A service is asked through `/chat`, unless the answer is to be streamed. Needs a running loop.

    With `is_timed`, a reply that the limit of tokens ended among its thoughts is an answer.
    """

    def __init__(self, endpoint: Endpoint, timeout: float, *, stream: bool, is_timed: bool) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._stream = stream
        self._is_timed = is_timed
        self._takes_thoughts = is_timed and not endpoint.is_service
        self._uses_chat = endpoint.is_service and not stream
        self._url = endpoint.url_of("chat" if self._uses_chat else _CHAT)
        self._http = HttpClient(
            connect_seconds=_CONNECT_SECONDS,
            keepalive_seconds=_KEEPALIVE_SECONDS,
            proxy=proxy_for(endpoint.root),
            headers=endpoint.headers,
        )

    async def ask(self, index: int, conversation: Conversation) -> RequestResult:
        """If the server refuses a part of the request, it is sent without. Only its last form is timed."""
        changes, busy = set(self._endpoint.changes), None
        failure: Failure
        while True:
            body = self._body(conversation, changes)
            sent = time.perf_counter()
            try:
                answer = await self._send(body, changes)
                return RequestResult(index, sent, time.perf_counter(), answer)
            except NoAnswerError as cause:
                failure = cause.kind
                error = f"no answer within {self._timeout:g} s" if failure == "timeout" else str(cause)
            except _StatusError as cause:
                may_change = cause.status in (400, 422) and not self._endpoint.is_service
                if may_change and (change := change_asked_for(cause.text, changes)):
                    changes.add(change)
                    continue
                failure, error, busy = cause.failure, str(cause), cause.busy
            except NoReplyError as cause:
                failure, error = cause.failure, str(cause)
            error = excerpt(self._endpoint.without_key(error))
            return RequestResult(index, sent, time.perf_counter(), None, failure, error, busy)

    async def aclose(self) -> None:
        await self._http.aclose()

    def _body(self, conversation: Conversation, changes: set[str]) -> object:
        if self._uses_chat:
            options = {
                "generation_params": self._endpoint.generation_params,
                "cache_salt": self._is_timed and secrets.token_hex(8),
                "with_losing_candidates": True,
            }
            return conversation.model_dump() | {key: value for key, value in options.items() if value}
        return completion_body(self._endpoint, conversation, changes, stream=self._stream)

    async def _send(self, body: object, changes: set[str]) -> Answer:
        async with self._http.request(self._url, body, timeout=self._timeout) as response:
            if response.status != 200:
                text = self._endpoint.without_key((await _whole(response)).decode(errors="replace"))
                raise self._out_of_tokens() if _NO_ROOM_FOR_A_REPLY in text else _StatusError(response, text)
            # Only now are they known to help. A refusal may name a key just because it quotes the request.
            for change in changes - self._endpoint.changes:
                logger.info("%s refused a request, so it gets %s", self._endpoint.root, change)
                self._endpoint.changes.add(change)
            answer = await self._read(response)
        if not answer.reply and not self._takes_thoughts:
            raise self._out_of_tokens()
        return answer

    async def _read(self, response: Response) -> Answer:
        if response.content_type == "text/event-stream":
            stream = StreamReader()
            async for piece in _pieces(response):
                stream.feed(piece, time.perf_counter())
            return stream.answer(time.perf_counter())
        if self._uses_chat:
            return service_answer(await _whole(response), response.headers.get("X-Finish-Reason"))
        return completion_answer(await _whole(response))

    def _out_of_tokens(self) -> NoReplyError:
        limit = "generation_params.max_output_tokens" if self._endpoint.is_service else "--max-tokens"
        return NoReplyError(f"{_STILL_THINKING}; raise {limit}")


def connect(endpoint: Endpoint, timeout: float) -> httpx.Client:
    """For `call`, which is for code that is not asynchronous."""
    return httpx.Client(headers=endpoint.headers, timeout=timeout, trust_env=not endpoint.is_on_this_machine)


def call(
    client: httpx.Client, endpoint: Endpoint, route: str, body: object = None, backoff: Backoff | None = None
) -> Any:
    """With `backoff`, it waits for a busy server, unless the client is closed meanwhile."""
    while True:
        try:
            answer = _call_once(client, endpoint, route, body)
        except BusyError as busy:
            if backoff is None:
                raise
            due = time.monotonic() + backoff.pause_after(busy)
            while time.monotonic() < due and not client.is_closed:
                time.sleep(_SECONDS_OF_A_NAP)
            if client.is_closed:
                raise
        else:
            if backoff:
                backoff.note_answer()
            return answer


def _call_once(client: httpx.Client, endpoint: Endpoint, route: str, body: object) -> Any:
    url = endpoint.url_of(route)
    try:
        response = client.get(url) if body is None else client.post(url, json=body)
    except httpx.HTTPError as error:
        cause = endpoint.without_key(str(error)) or type(error).__name__
        raise TransientError(f"{url} does not answer ({cause}). Check the URL and the server.") from None
    status, text = response.status_code, endpoint.without_key(response.text)
    with suppress(ValueError, RecursionError):
        if response.is_success:
            return response.json()
    answer = f"{url} answered {status}: {excerpt(error_message(text.encode()))}"
    if busy := _busy(answer, status, response.headers, text):
        raise busy
    if response.is_server_error:
        raise TransientError(answer)
    raise RefusedError(f"{answer}, which is not JSON" if response.is_success else answer, status, text)


def _busy(message: str, status: int, headers: Mapping[str, str], text: str) -> BusyError | None:
    """No wait mends an account without credit, which OpenAI also answers with 429."""
    wait = retry_after(headers, text)
    is_limited = status == httpx.codes.TOO_MANY_REQUESTS and "insufficient_quota" not in text
    is_busy = is_limited or status == _OVERLOADED or (status >= 500 and wait is not None)
    return BusyError(message, wait) if is_busy else None


def with_model(endpoint: Endpoint, *, how_to_name: str, how_to_unlock: str) -> Endpoint:
    """The same endpoint, with where its routes lie and a model that it has: the one named, or else its first."""
    endpoint = _with_deployment(endpoint, how_to_name)
    places = [replace(endpoint, has_v1=has_v1) for has_v1 in (True, False)]
    if _ROOT_WITH_A_VERSION.search(endpoint.root):
        places.reverse()
    backoff, refusals = Backoff(_SECONDS_FOR_THE_LIST, Deadline(_SECONDS_TO_FIND_THE_MODEL)), []
    with connect(endpoint, _SECONDS_FOR_THE_LIST) as client:
        for place in places:
            try:
                if listed := _models_in(call(client, place, "v1/models", backoff=backoff)):
                    return _with_listed_model(place, listed)
            except RefusedError as error:
                refusals.append(error)
        # Azure's deployments have no list, and a key may be good for chats alone.
        if endpoint.model:
            refusals = []
            for place in places:
                if not (refusal := _refusal_of_a_chat(client, place)):
                    return place
                refusals.append(refusal)
    if locked := next((each for each in refusals if each.status in _LOCKED), None):
        if endpoint.model or not endpoint.api_key:
            raise BadInputError(f"{locked}. Give its key with {how_to_unlock}.")
        raise BadInputError(
            f"{locked}. Check the key in {how_to_unlock}, or name the model with {how_to_name}."
        )
    if endpoint.model:
        raise BadInputError(f"{refusals[0]}. Check the URL, and the model in {how_to_name}.")
    found = refusals[0] if refusals else f"{places[0].url_of('v1/models')} lists no model"
    raise BadInputError(f"{found}. Check the URL, or name the model with {how_to_name}.")


def _with_deployment(endpoint: Endpoint, how_to_name: str) -> Endpoint:
    """On Azure, the model is a deployment, which the URL names."""
    if named := re.search(r"/openai/deployments/([^/?]+)", endpoint.root):
        return replace(endpoint, model=endpoint.model or named[1])
    if resource := re.fullmatch(r"(\w+://[^/]+)(?:/openai)?(\?.*)", endpoint.root):
        if not endpoint.model:
            raise BadInputError(f"{endpoint.root} names no deployment. Name one with {how_to_name}.")
        deployment = quote(endpoint.model, safe="")
        return replace(endpoint, root=f"{resource[1]}/openai/deployments/{deployment}{resource[2]}")
    return endpoint


def _models_in(listing: Any) -> list[str]:
    """Together's is a bare list."""
    with suppress(LookupError, TypeError):
        return [str(card["id"]) for card in (listing if isinstance(listing, list) else listing["data"])]
    return []


def _with_listed_model(endpoint: Endpoint, listed: list[str]) -> Endpoint:
    # Gemini lists its models with a prefix that a request can do without.
    if endpoint.model and not {endpoint.model, f"models/{endpoint.model}"}.intersection(listed):
        hint = suggestion(endpoint.model, listed[:50])
        logger.warning("%s does not list the model %r. %s", endpoint.root, endpoint.model, hint)
    return replace(endpoint, model=endpoint.model or listed[0])


def _refusal_of_a_chat(client: httpx.Client, endpoint: Endpoint) -> RefusedError | None:
    """Only if the route is not there, or not open to us. Any other failure is for the measures to count."""
    body = {"model": endpoint.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    try:
        with suppress(TransientError):
            call(client, endpoint, _CHAT, body)
    except RefusedError as error:
        return error if error.status in (*_LOCKED, 404, 405) or error.status // 100 == 3 else None
    return None


async def _whole(response: Response) -> bytes:
    return b"".join([piece async for piece in _pieces(response)])


async def _pieces(response: Response) -> AsyncIterator[bytes]:
    size = 0
    async for piece in response.content.iter_any():
        if (size := size + len(piece)) > _MAX_ANSWER_BYTES:
            raise NoReplyError(f"an answer of more than {_MAX_ANSWER_BYTES:,} bytes")
        yield piece
