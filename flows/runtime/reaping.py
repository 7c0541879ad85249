"""The reaper, joined to what Prefect knows."""

from uuid import UUID

from greenroom.flows.runtime import flow_runs
from greenroom.lifecycle import reaper
from greenroom.registry.platform import is_paused
from greenroom.registry.registry import Registry
from greenroom.settings import Settings


def reconcile(registry: Registry, settings: Settings) -> list[str]:
    """Put right what killed runs left, unless automatic changes are paused. Returns what was mended."""
    if is_paused(registry):
        return []
    reaped = reaper.reap(registry, settings, flow_runs.obituary, flow_runs.reschedule, flow_runs.post_mortem)
    for flow_run_id in reaped.dead_flow_runs:
        flow_runs.mark_crashed(UUID(flow_run_id), "Its process was killed, or its machine was lost.")
    return reaped.mended
