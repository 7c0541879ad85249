"""The scheduled reaper. Hooks do not run after SIGKILL or a lost machine, so this reconciles too."""

from prefect import flow

from greenroom.blocks.platform import settings_or_last_seen
from greenroom.flows.runtime.events import open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.reaping import reconcile
from greenroom.lifecycle.capacity import keep_within_limits


@flow(flow_run_name="reap")
def reap() -> list[str]:
    """Put right what killed runs left, and keep the live services within their limits."""
    registry = open_registry()
    with logging_to_run():
        settings = settings_or_last_seen(registry)
        mended = reconcile(registry, settings)
        retired = keep_within_limits(registry, settings.target.max_live_services)
    return mended + [f"Deactivated {submission_id}" for submission_id in retired]
