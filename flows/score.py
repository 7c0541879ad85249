"""The family-friendly score, as a run of its own."""

from typing import Any

from prefect import flow

from greenroom.blocks.platform import load_hub
from greenroom.flows.runtime.duty import on_duty
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.slots import Slot
from greenroom.flows.runtime.stage import stage
from greenroom.lifecycle.measures import policy_of, score_submission
from greenroom.lifecycle.service import await_profiling
from greenroom.settings.evaluation import EvaluationPolicy


@flow
def score(submission_id: str, evaluation: dict[str, Any] | None = None, fresh: bool = False) -> None:
    """Judge a service's replies, compare them with the champion's, and decide its verdict again.

    Args:
        submission_id: A deployed submission, as `greenroom list` shows it.
        evaluation: Evaluation settings for this run alone, as {"samples": 5000}.
        fresh: Discard the saved samples, and do not go on from them.
    """
    policy = policy_of(open_registry().get(submission_id), evaluation)
    with on_duty(submission_id, "score") as record, Slot() as slot:
        load_hub()
        await_profiling(open_registry(), record)
        slot.take()
        _score(record.submission_id, policy, fresh)


@stage("score", retries=0)
def _score(submission_id: str, policy: EvaluationPolicy, fresh: bool) -> None:
    score_submission(open_registry(), submission_id, policy, fresh=fresh)
