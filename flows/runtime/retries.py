"""Tasks that are tried again after an outage, and after nothing else."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import httpx
from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.results import ResultRecord  # type: ignore[attr-defined]
from prefect.settings import get_current_settings

from greenroom.errors import TransientError

P = ParamSpec("P")
R = TypeVar("R")

_BACKOFF_SECONDS = [2.0, 8.0]
_LONGEST_RETRY_AFTER = 600


def retried_task(name: str, **options: Any) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Three attempts, with backoff and jitter. Retries are here alone, so that they do not multiply."""
    defaults: dict[str, Any] = {
        "retries": len(_BACKOFF_SECONDS),
        "retry_delay_seconds": _BACKOFF_SECONDS,
        "retry_jitter_factor": 0.5,
        "retry_condition_fn": _is_outage,
        "task_run_name": name,
        "cache_policy": NO_CACHE,
        "persist_result": False,
    }
    return task(name=name, **defaults | options)


def error_of(state: State[Any]) -> object:
    return state.data.result if isinstance(state.data, ResultRecord) else state.data


def _is_outage(task: Task[Any, Any], run: TaskRun, state: State[Any]) -> bool:
    if not isinstance(error := error_of(state), TransientError):
        return False
    # Prefect's delays are fixed beforehand, so this is the one place to honour Retry-After.
    time.sleep(min(error.retry_after or 0, _LONGEST_RETRY_AFTER))
    return True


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
