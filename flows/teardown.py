"""Teardown, for Prefect's UI and automations."""

from prefect import flow

from greenroom.flows.runtime import flow_runs
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.pipeline.lifecycle import transitions


@flow(flow_run_name="{submission_id} teardown")
def teardown(submission_id: str, why: str = "asked for in Prefect", force: bool = False) -> None:
    """Stop a submission's service, and delete its artifact unless another submission shares it.

    Args:
        submission_id: A submission, as `greenroom list` shows it.
        why: The reason, for the submission's history.
        force: Also if it is needed, as a recent champion is.
    """
    registry = open_registry()
    record = registry.get(submission_id)
    flow_runs.label(record, f"{record.submission_id} teardown")
    with logging_to_run(record.submission_id):
        transitions.teardown(registry, record.submission_id, by=flow_runs.actor(), why=why, force=force)
