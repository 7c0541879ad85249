"""Promoting, with nobody asking, a challenger that beats the champion with confidence."""

import logging

from greenroom.errors import GreenroomError
from greenroom.lifecycle.champion import current_champion, objection, promote
from greenroom.lifecycle.comparison import compare_with_champion
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.settings.arena import ArenaSettings
from greenroom.users import AUTOMATIC

logger = logging.getLogger(__name__)


def promote_challenger(registry: Registry, settings: ArenaSettings) -> Record | None:
    """Needs standings that are up to date. One that has been the champion is left to people, so a rollback holds."""
    if not settings.auto_promote or not (champion := current_champion(registry)):
        return None
    challengers = [
        (standing.lead - standing.lead_margin, record.submission_id, standing)
        for record in registry.records("deployed")
        if record.crowning is None
        if (standing := record.standing) and standing.is_rated and standing.against_champion == "ahead"
        if standing.lead is not None and standing.lead_margin is not None
        if not objection(registry, record)
    ]
    if not challengers:
        return None
    _, challenger, standing = max(challengers)
    why = (
        f"it leads {champion.submission_id} by {standing.lead:.0f} ± {standing.lead_margin:.0f} points "
        f"after {standing.battles} battles"
    )
    try:
        compare_with_champion(registry, challenger)
        return promote(registry, challenger, by=AUTOMATIC, why=why, replacing=champion.submission_id)
    except GreenroomError as error:
        logger.warning("%s leads in votes, but is not promoted. %s", challenger, error)
        return None
