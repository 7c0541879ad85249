"""One timed request to a service's `/chat` route, and whether its answer counts as a reply."""

import asyncio
import ipaddress
import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import httpx

from greenroom.conversations.conversation import Conversation
from greenroom.conversations.replies import is_text
from greenroom.errors import BadInputError, describe

Failure = Literal["unreachable", "timeout", "bad answer"]

_CONNECT_SECONDS = 10
# Servers close idle connections after 5 s, and a request that races the close would count as failed.
_KEEPALIVE_SECONDS = 2
_KEPT_ERRORS = 5


@dataclass(frozen=True)
class Exchange:
    """A request and what came of it: a reply, or else a failure with its error. Times are monotonic."""

    conversation: Conversation
    sent: float
    ended: float
    reply: str = ""
    failure: Failure | None = None
    error: str = ""

    @property
    def latency(self) -> float:
        return self.ended - self.sent


class _NoReplyError(Exception):
    """The service answered, but not with a reply."""


class ChatClient:
    def __init__(self, url: str, timeout: float) -> None:
        self._route = _chat_route(url)
        self._timeout = timeout
        self._http = httpx.AsyncClient(
            # Without a cap, no request waits for a connection, which would pass for the server's latency.
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS
            ),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            trust_env=not _is_loopback(self._route.host),
        )

    async def ask(self, conversation: Conversation) -> Exchange:
        body = conversation.model_dump()
        sent = time.perf_counter()
        failure: Failure
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._http.post(self._route, json=body)
            return Exchange(conversation, sent, time.perf_counter(), reply=_reply_in(response))
        except TimeoutError:
            failure, error = "timeout", f"no answer within {self._timeout:g} s"
        except (httpx.ConnectError, httpx.ConnectTimeout) as cause:
            failure, error = "unreachable", _root_cause(cause)
        except httpx.HTTPError as cause:
            failure, error = "bad answer", _root_cause(cause)
        except _NoReplyError as cause:
            failure, error = "bad answer", str(cause)
        return Exchange(conversation, sent, time.perf_counter(), failure=failure, error=error)

    async def aclose(self) -> None:
        await self._http.aclose()


def commonest_errors(exchanges: Iterable[Exchange]) -> tuple[str, ...]:
    errors = Counter(exchange.error for exchange in exchanges if exchange.failure)
    return tuple(error for error, _ in errors.most_common(_KEPT_ERRORS))


def _reply_in(response: httpx.Response) -> str:
    if response.status_code != httpx.codes.OK:
        raise _NoReplyError(f"HTTP {response.status_code}: {_excerpt(response) or response.reason_phrase}")
    try:
        reply = response.json()["model_output"]
    except (ValueError, LookupError, TypeError, RecursionError):
        reply = None
    if not isinstance(reply, str):
        raise _NoReplyError(f"no model_output text in the answer {_excerpt(response)!r}")
    if not is_text(reply):
        raise _NoReplyError(f"a reply without words: {reply[:60]!r}" if reply.strip() else "an empty reply")
    # JSON can carry half of a surrogate pair, which no tokenizer or log file takes.
    return reply.encode(errors="replace").decode()


def _excerpt(response: httpx.Response) -> str:
    return "".join(filter(str.isprintable, " ".join(response.text[:200].split())))


def _root_cause(error: httpx.HTTPError) -> str:
    """httpx's own message is often empty or vague; the operating system's lies further down the chain."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionError) and cause.errno:
            return f"{type(error).__name__}: {os.strerror(cause.errno)}"
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
    return describe(error)


def _chat_route(url: str) -> httpx.URL:
    try:
        route = httpx.URL(f"{url.rstrip('/')}/chat")
    except httpx.InvalidURL:
        route = httpx.URL()
    if route.scheme not in ("http", "https") or not route.host:
        raise BadInputError(f"{url!r} is not a service's URL. Give its root, such as http://127.0.0.1:8000.")
    return route


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
