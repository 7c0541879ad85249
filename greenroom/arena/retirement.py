"""Deactivating submissions whose time in the arena is over, and later tearing them down."""

import logging
from datetime import datetime

from greenroom.errors import GreenroomError
from greenroom.lifecycle.transitions import Retired, retire_unless_spared
from greenroom.registry.record import AUTOMATIC, Record, now
from greenroom.registry.registry import Registry
from greenroom.registry.usage import last_used
from greenroom.settings.arena import ArenaSettings

logger = logging.getLogger(__name__)


def retire(registry: Registry, settings: ArenaSettings) -> list[str]:
    """Needs standings that are up to date. Returns what was done."""
    done = []
    # Blends go first, since that frees their members.
    for record in sorted(registry.records("deployed"), key=lambda record: record.blend is None):
        if why := _why_deactivate(registry, record, settings):
            done += _unless_spared(registry, record, "inactive", why)
    for record in registry.records("inactive"):
        change, grace = record.history[-1], settings.teardown_after_hours
        # What a person deactivated stays until a person tears it down.
        if change.by == AUTOMATIC and 0 < grace <= _hours_since(change.at):
            why = f"it has been inactive for {grace:g} hours (arena.teardown_after_hours)"
            done += _unless_spared(registry, record, "torndown", why)
    return done


def _why_deactivate(registry: Registry, record: Record, settings: ArenaSettings) -> str | None:
    standing = record.standing if record.standing and record.standing.is_rated else None
    if standing and standing.against_champion == "ahead" and record.crowning is None:
        return None  # It waits to be promoted.
    if standing and standing.against_champion == "behind" and settings.retire_below_champion:
        return f"it trails the champion by {-(standing.lead or 0):.0f} ± {standing.lead_margin:.0f} points"
    if record.standing and 0 < settings.retire_after_battles <= record.standing.battles:
        return f"it has had its {settings.retire_after_battles} battles (arena.retire_after_battles)"
    deployed_at = record.history[-1].at
    active_at = max(deployed_at, last_used(registry, record.submission_id) or deployed_at)
    if 0 < settings.retire_after_idle_hours <= _hours_since(active_at):
        return f"it sat idle for {settings.retire_after_idle_hours:g} hours (arena.retire_after_idle_hours)"
    return None


def _unless_spared(registry: Registry, record: Record, status: Retired, why: str) -> list[str]:
    try:
        if not retire_unless_spared(registry, record, status, why):
            return []
    except GreenroomError as error:
        logger.warning("%s could not be retired: %s", record.submission_id, error)
        return []
    done = f"{record.submission_id} is {status}: {why}"
    logger.info("%s", done)
    return [done]


def _hours_since(time: datetime) -> float:
    return (now() - time).total_seconds() / 3600
