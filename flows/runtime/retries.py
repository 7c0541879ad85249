"""The options that tasks share: they are tried again after an outage, and after nothing else."""

import asyncio
import logging
from typing import Any

import httpx
from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.results import ResultRecord  # type: ignore[attr-defined]
from prefect.settings import get_current_settings

from greenroom.errors import TransientError
from greenroom.formats.units import format_seconds
from greenroom.system.waiting import pause

logger = logging.getLogger(__name__)

RETRY_SECONDS = (2.0, 8.0)
_LONGEST_RETRY_AFTER = 600


def error_of(state: State[Any]) -> object:
    return state.data.result if isinstance(state.data, ResultRecord) else state.data


def _is_outage(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> bool:
    if not isinstance(error := error_of(state), TransientError):
        return False
    # Prefect's delays are fixed beforehand, so this is the one place to wait for as long as a server asks.
    if wait := error.retry_after:
        if wait > _LONGEST_RETRY_AFTER:  # An earlier attempt would be refused too.
            return False
        logger.warning("Waiting %s before the next attempt. %s", format_seconds(wait), error)
        pause(wait)
    return True


# Only tasks retry, so that retries do not multiply.
ON_OUTAGE: dict[str, Any] = {
    "retry_condition_fn": _is_outage,
    "retry_delay_seconds": list(RETRY_SECONDS),
    "retry_jitter_factor": 0.5,
}
UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def prefect_outage(error: BaseException | None) -> str | None:
    """The cause in words, if that is what `error` comes of."""
    # So Prefect's engine ends a run whose lease on its deployment's slot it could not renew.
    # A person's cancellation arrives as a signal.
    if isinstance(error, asyncio.CancelledError):
        return "Prefect ended the run, as its server was away when the run's lease was due."
    while error is not None:
        if _is_from_server(error):
            return f"Prefect's server was away ({type(error).__name__})."
        error = error.__cause__
    return None


def _is_from_server(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        is_outage = error.response.is_server_error or error.response.status_code == 429
    else:
        is_outage = isinstance(error, httpx.TransportError)
    try:
        return is_outage and str(error.request.url).startswith(str(get_current_settings().api.url))  # type: ignore[attr-defined]
    except RuntimeError:  # It has no request.
        return False
