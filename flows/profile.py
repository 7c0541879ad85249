"""The load sweep, as a run of its own."""

from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from greenroom.flows import tasks
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.slots import Slot
from greenroom.flows.runtime.tracking import track_run
from greenroom.pipeline.lifecycle.measures import await_score, policy_of
from greenroom.pipeline.lifecycle.verdict import is_rejected


@flow
def profile(
    submission_id: str, evaluation: dict[str, Any] | None = None, stop_at_reject: bool = False
) -> State[None] | None:
    """Measure a service's latency and throughput under load, and decide its verdict again.

    Args:
        submission_id: A deployed submission, as `greenroom list` shows it.
        evaluation: Evaluation settings for this run alone, as {"sweep_requests": 200}.
        stop_at_reject: Measure nothing if a gate has rejected it already.
    """
    policy = policy_of(open_registry().get(submission_id), evaluation)
    with track_run(submission_id, "profile") as record, Slot() as slot:
        if is_rejected(await_score(open_registry(), record)) and stop_at_reject:
            return Completed(name="Skipped", message="A gate has rejected it.")
        slot.take()
        tasks.profile(record.submission_id, policy)
    return None
