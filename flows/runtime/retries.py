"""Tasks that are tried again after an outage, and after nothing else."""

import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.results import ResultRecord  # type: ignore[attr-defined]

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
