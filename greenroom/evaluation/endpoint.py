"""Where requests go (one of our services, or any OpenAI-compatible server), and what came of each."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import quantiles
from urllib.parse import urlsplit

from greenroom.evaluation.backoff import BusyError
from greenroom.formats.conversations.conversation import is_text
from greenroom.formats.urls import checked_url, is_on_this_machine, key_in
from greenroom.storage.records.results import Failure

_KEPT_ERRORS = 5
_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
# What reading JSON of another shape raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True)
class Endpoint:
    # As `checked_url` gives it.
    root: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    # A service of ours has the route `/chat`, and generation settings of its own.
    is_service: bool = False
    # For `/chat`, in place of the service's own.
    generation_params: Mapping[str, object] | None = field(default=None, compare=False)
    max_tokens: int | None = None
    # Whether OpenAI's routes lie under `/v1`, and not right under the root.
    has_v1: bool = True
    # What its refusals have had us change in every request.
    changes: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of_service(cls, url: str) -> "Endpoint":
        return cls(checked_url(url), api_key=key_in("GREENROOM_API_KEY"), is_service=True)

    def url_of(self, route: str) -> str:
        path, mark, query = self.root.partition("?")
        return f"{path}/{route if self.has_v1 else route.removeprefix('v1/')}{mark}{query}"

    @property
    def headers(self) -> dict[str, str]:
        """Azure takes a key in either of two headers, by the kind of resource, and Entra's token only as a bearer."""
        if not self.api_key:
            return {}
        url = urlsplit(self.root)
        is_azure = (
            url.query or "/openai/deployments/" in url.path or (url.hostname or "").endswith(".azure.com")
        )
        is_token = self.api_key.startswith("eyJ")
        azure = {"api-key": self.api_key} if is_azure and not is_token else {}
        return {"Authorization": f"Bearer {self.api_key}", **azure}

    @property
    def is_on_this_machine(self) -> bool:
        return is_on_this_machine(self.root)

    def without_key(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return text.replace(self.api_key, "[key]") if self.api_key else text


@dataclass(frozen=True)
class Answer:
    # Empty only if the limit of tokens came while the model was still thinking.
    reply: str
    # None where the server does not say.
    is_cut_off: bool | None = None
    # Of a stream: when its first token came, and the mean seconds between its tokens.
    first_token_at: float | None = None
    inter_token: float | None = None
    # Of a service of ours.
    losing_candidates: tuple[str, ...] = ()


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
    # Of a failure that asking again later may mend.
    busy: BusyError | None = None

    @property
    def latency(self) -> float:
        return self.ended - self.sent


class NoReplyError(Exception):
    """The server answered, but not with a reply. The message may quote that answer whole, key and all."""

    failure: Failure = "bad answer"


class EmptyReplyError(NoReplyError):
    failure = "empty"


def service_answer(body: bytes, finish_reason: str | None) -> Answer:
    try:
        answer = json.loads(body)
        reply, losers = answer["model_output"], tuple(map(_storable, answer.get("losing_candidates", ())))
    except MALFORMED:
        reply = None
    if not isinstance(reply, str):
        raise NoReplyError(f"no model_output text in the answer {body.decode(errors='replace')!r}")
    is_cut_off = finish_reason == "length" if finish_reason else None
    return Answer(checked_reply(reply), is_cut_off, losing_candidates=losers)


def commonest(errors: Iterable[str]) -> tuple[str, ...]:
    return tuple(error for error, _ in Counter(filter(None, errors)).most_common(_KEPT_ERRORS))


def percentiles(values: Sequence[float]) -> dict[str, float]:
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return {str(percent): cuts[percent - 1] for percent in _PERCENTILES}


def excerpt(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text[:300].split())))


def checked_reply(reply: str) -> str:
    if not is_text(reply):
        raise EmptyReplyError(f"a reply without words: {reply[:60]!r}" if reply.strip() else "an empty reply")
    return _storable(reply)


def _storable(reply: str) -> str:
    """JSON can carry half of a surrogate pair, or a zero, which no tokenizer or database takes."""
    return reply.encode(errors="replace").decode().replace("\0", "")
