"""Deactivating submissions whose time in the arena is over, and, where that is set, tearing them down later."""

import logging
from datetime import datetime
from itertools import pairwise

from greenroom.arena.direct_use import note_direct_use
from greenroom.errors import GreenroomError
from greenroom.lifecycle.leaders import leaders
from greenroom.lifecycle.transitions import Retired, retire_unless_spared
from greenroom.registry.record import Record, StatusChange, now
from greenroom.registry.registry import Registry
from greenroom.registry.usage import last_used
from greenroom.settings.arena import ArenaSettings
from greenroom.targets.factory import open_target
from greenroom.users import AUTOMATIC

logger = logging.getLogger(__name__)

# Each reason that is given here ends by naming its setting, which tells it from any other in a history.
_RULE = "(arena.retire_"


def retire(registry: Registry, settings: ArenaSettings) -> list[str]:
    """Needs standings that are up to date. Returns what was done."""
    done, leading = [], leaders(registry)

    def is_wanted(record: Record) -> bool:
        return record.submission_id in leading or _awaits_promotion(record)

    # Blends go first, since that frees their members.
    for record in sorted(registry.records("deployed"), key=lambda record: record.blend is None):
        is_use_known = note_direct_use(registry, record)
        why = _why_outplayed(record, settings) or (is_use_known and _why_idle(registry, record, settings))
        if why and not is_wanted(record):
            done += _unless_spared(registry, record, "inactive", why)
    for record in registry.records("inactive"):
        change, grace = record.history[-1], settings.teardown_after_hours
        # What a person, a lost service or a lack of room made inactive stays until a person tears it down.
        if _is_retirement(change) and not is_wanted(record) and 0 < grace <= _hours_since(change.at):
            why = f"it has been inactive for {grace:g} hours (arena.teardown_after_hours)"
            done += _unless_spared(registry, record, "torndown", why)
    return done


def _awaits_promotion(record: Record) -> bool:
    standing = record.standing
    return bool(
        standing and standing.is_rated and standing.against_champion == "ahead" and not record.crowning
    )


def _is_retirement(change: StatusChange) -> bool:
    return change.by == AUTOMATIC and _RULE in change.why


def _was_brought_back(record: Record) -> bool:
    """By a person, who knew of its battles. Its count and its rating would retire it again at once."""
    return any(
        _is_retirement(change)
        and "idle" not in change.why
        and then.status == "deployed"
        and then.by != AUTOMATIC
        for change, then in pairwise(record.history)
    )


def _why_outplayed(record: Record, settings: ArenaSettings) -> str | None:
    if (standing := record.standing) is None or _was_brought_back(record):
        return None
    if standing.is_rated and standing.against_champion == "behind" and settings.retire_below_champion:
        gap = f"{-(standing.lead or 0):.0f} ± {standing.lead_margin:.0f} points"
        return f"it trails the champion by {gap} (arena.retire_below_champion)"
    if 0 < settings.retire_after_battles <= standing.battles:
        return f"it has had its {settings.retire_after_battles} battles (arena.retire_after_battles)"
    return None


def _why_idle(registry: Registry, record: Record, settings: ArenaSettings) -> str | None:
    deployed_at = record.history[-1].at
    active_at = max(deployed_at, last_used(registry, record.submission_id) or deployed_at)
    if 0 < settings.retire_after_idle_hours <= _hours_since(active_at):
        return f"it sat idle for {settings.retire_after_idle_hours:g} hours (arena.retire_after_idle_hours)"
    return None


def _unless_spared(registry: Registry, record: Record, status: Retired, why: str) -> list[str]:
    try:
        if _is_down(record) or not retire_unless_spared(registry, record, status, why):
            return []
    except GreenroomError as error:
        logger.warning("%s could not be retired: %s", record.submission_id, error)
        return []
    done = f"{record.submission_id} is {status}: {why}"
    logger.info("%s", done)
    return [done]


def _is_down(record: Record) -> bool:
    """Retired while its service is lost or frozen, it could be torn down for having been down."""
    if record.status != "deployed" or record.blend:
        return False
    return not open_target(record.settings).is_answering(record.submission_id, str(record.service_url))


def _hours_since(time: datetime) -> float:
    return (now() - time).total_seconds() / 3600
