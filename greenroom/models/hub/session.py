"""The HTTP client of huggingface_hub, with a timeout on every request and a bounded wait for the Hub's limits.

The library's own has no timeout, and most of its calls take none. Importing this module replaces it for the whole
process, so the calls that transformers makes are covered too.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
from huggingface_hub.utils import _http

from greenroom.formats.units import format_seconds
from greenroom.system.waiting import pause, retry_after

logger = logging.getLogger(__name__)

OUTAGE_STATUSES = (408, 429, 500, 502, 503, 504)
REQUEST_SECONDS = 30
# The Hub answers a mirror's commit only once it has copied the files.
_WRITE_SECONDS = 300
# For one request. The Hub counts requests in windows of 5 minutes.
LONGEST_WAIT = 360
_MOST_WAITS = 3

_may_wait = ContextVar("_may_wait", default=True)


@contextmanager
def without_waiting() -> Iterator[None]:
    """For a caller that has a cached answer to fall back on, or that only checks the Hub."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def asked_wait(response: httpx2.Response) -> float | None:
    """The seconds after which the Hub says that a refused request is worth repeating."""
    if response.status_code not in OUTAGE_STATUSES:
        return None
    # Every response has this header, so it is the cause only when no request remains.
    limit = _http.parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0 and response.status_code == 429:
        return limit.reset_in_seconds + 1  # The header has whole seconds.
    return retry_after(response.headers)


class _Client(httpx2.Client):
    def __init__(self) -> None:
        super().__init__(
            event_hooks={"request": [_http.hf_request_event_hook]}, follow_redirects=True, timeout=None
        )

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Here, since the library passes `timeout=None`, which overrides a client's default.
        default = REQUEST_SECONDS if request.method in ("GET", "HEAD") else _WRITE_SECONDS
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or default for step, seconds in timeouts.items()}
        waits: list[float] = []
        while (wait := asked_wait(response := super().send(request, **options))) is not None:
            response.read()
            if not _may_wait.get() or len(waits) == _MOST_WAITS or sum(waits) + wait > LONGEST_WAIT:
                # Raised here, or the library would wait again, five times and with no bound.
                _http.hf_raise_for_status(response)
            cause = "rate limit is reached" if response.status_code == 429 else "server is busy"
            logger.warning("The Hub's %s. Waiting %s, as it asks.", cause, format_seconds(wait))
            pause(wait)
            waits.append(wait)
        return response


# A program that has chosen a client of its own keeps it.
if _http._GLOBAL_CLIENT_FACTORY is _http.default_client_factory:
    _http.set_client_factory(_Client)
