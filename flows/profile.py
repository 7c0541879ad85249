"""The load sweep, as a run of its own."""

from prefect import flow

from greenroom.flows import stages
from greenroom.flows.runtime.duty import on_duty
from greenroom.flows.runtime.slots import Slot


@flow
def profile(submission_id: str) -> None:
    """Measure a service's latency and throughput under load, and decide its verdict again.

    Args:
        submission_id: A deployed submission, as `greenroom list` shows it.
    """
    with on_duty(submission_id, "profile") as record, Slot(record.settings) as slot:
        slot.take()
        stages.profile(record.submission_id)
