"""The scheduled reaper. Hooks do not run after SIGKILL or a lost machine, so this reconciles too."""

from prefect import flow

from greenroom.blocks.platform import settings_or_last_seen
from greenroom.flows.runtime.events import emit_outage, open_registry
from greenroom.flows.runtime.logs import logging_to_run
from greenroom.flows.runtime.lost_runs import reconcile
from greenroom.flows.runtime.slots import free_leaked_slots
from greenroom.pipeline.lifecycle.capacity import keep_within_limits
from greenroom.pipeline.lifecycle.supervisor import Supervisor


@flow(flow_run_name="reap")
def reap() -> list[str]:
    """Put right what killed runs left, start the services that must stay live, and keep within the limits."""
    registry = open_registry()
    with logging_to_run():
        settings = settings_or_last_seen(registry)
        fixed = reconcile(registry, settings)
        if leaked := free_leaked_slots():
            fixed.append(f"Freed {leaked} of the target's slots, which no run held")
        fixed += [f"Started {name} again" for name in Supervisor(registry, emit_outage).restore()]
        retired = keep_within_limits(registry, settings.target.max_live_services)
    return fixed + [f"Deactivated {submission_id}" for submission_id in retired]
