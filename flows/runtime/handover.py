"""Handing a submission to a worker."""

from typing import Any

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from greenroom.blocks.platform import load_settings
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.flow_runs import tags_of
from greenroom.registry.record import Record
from greenroom.submission.submission import Submission


def hand_over(
    submission: Submission, parameters: dict[str, Any], *, by: str, key: str | None = None
) -> Record | None:
    """None if `submit/default` is not deployed. The same `key` again gives the same run and record."""
    registry = open_registry()
    settings = load_settings(registry)
    with get_client(sync_client=True) as client:
        try:
            deployment = client.read_deployment_by_name("submit/default")
        except ObjectNotFound:
            return None
        run = client.create_flow_run_from_deployment(
            deployment.id, parameters=parameters, idempotency_key=key
        )
        record = registry.register(submission, settings, by=by, flow_run_id=str(run.id))
        client.update_flow_run(run.id, name=record.submission_id, tags=tags_of(record))
    return record
