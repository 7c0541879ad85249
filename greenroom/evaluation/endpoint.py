"""Where requests go (one of our services, or any OpenAI-compatible server), and what came of each."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import quantiles
from typing import Any

from greenroom.formats.conversations.conversation import is_text
from greenroom.formats.urls import checked_url, is_on_this_machine, key_in
from greenroom.storage.records.results import Failure

_KEPT_ERRORS = 5
_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Endpoint:
    # Without `/v1`.
    root: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    # A service of ours has the route `/chat`, and generation settings of its own.
    is_service: bool = False
    max_tokens: int | None = None

    @classmethod
    def of_service(cls, url: str) -> "Endpoint":
        return cls(checked_url(url), api_key=key_in("GREENROOM_API_KEY"), is_service=True)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def is_on_this_machine(self) -> bool:
        return is_on_this_machine(self.root)

    def without_key(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return text.replace(self.api_key, "[key]") if self.api_key else text


@dataclass(frozen=True)
class Answer:
    reply: str
    # None where the server does not say.
    is_cut_off: bool | None = None
    # Of a stream: when its first token came, and the mean seconds between its tokens.
    first_token_at: float | None = None
    inter_token: float | None = None


@dataclass(frozen=True)
class RequestResult:
    """It has an answer, or else a failure with its error. Times are monotonic."""

    # Its conversation's place among those that were to be sent.
    index: int
    sent: float
    ended: float
    answer: Answer | None = None
    failure: Failure | None = None
    error: str = ""

    @property
    def latency(self) -> float:
        return self.ended - self.sent


class NoReplyError(Exception):
    """The server answered, but not with a reply."""

    failure: Failure = "bad answer"


class EmptyReplyError(NoReplyError):
    failure = "empty"


def service_answer(body: bytes, finish_reason: str | None) -> Answer:
    try:
        reply = json.loads(body)["model_output"]
    except _MALFORMED:
        reply = None
    if not isinstance(reply, str):
        raise NoReplyError(f"no model_output text in the answer {excerpt(body)!r}")
    return Answer(_checked(reply), _is_cut_off(finish_reason))


def completion_answer(body: bytes) -> Answer:
    try:
        choice = json.loads(body)["choices"][0]
        reply = "" + (choice["message"].get("content") or "")
    except _MALFORMED:
        raise NoReplyError(f"no chat completion in the answer {excerpt(body)!r}") from None
    return Answer(_checked(reply), _is_cut_off(choice.get("finish_reason")))


class StreamReader:
    """A chat completion's server-sent events, in whatever pieces they arrive."""

    def __init__(self) -> None:
        self._unread = b""
        self._reply: list[str] = []
        self._token_times: list[float] = []
        self._tokens = 0
        self._finish_reason: str | None = None
        self._is_done = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or not (event := line[5:].strip()):
                continue
            if event == b"[DONE]":
                self._is_done = True
                continue
            try:
                self._note(json.loads(event), now)
            except _MALFORMED:
                raise NoReplyError(f"the stream broke off with {excerpt(event)!r}") from None

    def answer(self, now: float) -> Answer:
        self.feed(b"\n", now)
        if not self._is_done and not self._finish_reason:
            raise NoReplyError("the stream ended before the reply did")
        reply = _checked("".join(self._reply))
        first, last = self._token_times[0], self._token_times[-1]
        # A server may put several tokens in one event, so its own count comes first.
        gaps = max(self._tokens, len(self._token_times)) - 1
        inter_token = (last - first) / gaps if len(self._token_times) > 1 else None
        return Answer(reply, _is_cut_off(self._finish_reason), first, inter_token)

    def _note(self, chunk: Any, now: float) -> None:
        if chunk.get("error"):
            raise ValueError
        if usage := chunk.get("usage"):
            self._tokens = int(usage.get("completion_tokens") or 0)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := delta.get("content"):
                self._reply.append("" + text)
            if text or delta.get("reasoning_content") or delta.get("reasoning"):
                self._token_times.append(now)
            self._finish_reason = choice.get("finish_reason") or self._finish_reason


def commonest(errors: Iterable[str]) -> tuple[str, ...]:
    return tuple(error for error, _ in Counter(filter(None, errors)).most_common(_KEPT_ERRORS))


def percentiles(values: Sequence[float]) -> dict[str, float]:
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return {str(percent): cuts[percent - 1] for percent in _PERCENTILES}


def excerpt(body: bytes | str) -> str:
    text = body[:200].decode(errors="replace") if isinstance(body, bytes) else body[:200]
    return "".join(filter(str.isprintable, " ".join(text.split())))


def _is_cut_off(finish_reason: object) -> bool | None:
    return finish_reason == "length" if finish_reason else None


def _checked(reply: str) -> str:
    if not is_text(reply):
        raise EmptyReplyError(f"a reply without words: {reply[:60]!r}" if reply.strip() else "an empty reply")
    # JSON can carry half of a surrogate pair, or a zero, which no tokenizer or database takes.
    return reply.encode(errors="replace").decode().replace("\0", "")
