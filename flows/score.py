"""The family-friendly score, as a run of its own."""

from prefect import flow

from greenroom.blocks.platform import load_hub
from greenroom.flows import stages
from greenroom.flows.runtime.duty import on_duty
from greenroom.flows.runtime.slots import Slot


@flow
def score(submission_id: str) -> None:
    """Judge a service's replies for its family-friendly score, and decide its verdict again.

    Args:
        submission_id: A deployed submission, as `greenroom list` shows it.
    """
    with on_duty(submission_id, "score") as record, Slot(record.settings) as slot:
        load_hub()
        slot.take()
        stages.score(record.submission_id)
