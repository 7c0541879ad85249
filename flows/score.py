"""The measures of a service's replies, as a run of their own."""

from typing import Any

from prefect import flow

from greenroom.blocks.platform import load_hub
from greenroom.flows import tasks
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.slots import Slot
from greenroom.flows.runtime.tracking import track_run
from greenroom.pipeline.lifecycle.measures import await_sweep, policy_of


@flow
def score(
    submission_id: str,
    evaluation: dict[str, Any] | None = None,
    fresh: bool = False,
    stop_at_reject: bool = False,
) -> None:
    """Check a service's replies for health and safety, compare it with the champion, and decide its verdict again.

    Args:
        submission_id: A deployed submission, as `greenroom list` shows it.
        evaluation: Evaluation settings for this run alone, as {"samples": 5000}.
        fresh: Discard the saved samples, and do not go on from them.
        stop_at_reject: End at the first gate that rejects, and leave the other measures out.
    """
    policy = policy_of(open_registry().get(submission_id), evaluation)
    with track_run(submission_id, "score") as record, Slot() as slot:
        load_hub()
        await_sweep(open_registry(), record)
        slot.take()
        tasks.score(record.submission_id, policy, fresh, stop_at_reject)
