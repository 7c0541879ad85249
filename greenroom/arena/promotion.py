"""Promoting, with nobody asking, a challenger that beats the champion with confidence."""

from greenroom.lifecycle.champion import current_champion, promote
from greenroom.registry.record import AUTOMATIC, Record
from greenroom.registry.registry import Registry
from greenroom.settings.arena import ArenaSettings


def promote_challenger(registry: Registry, settings: ArenaSettings) -> Record | None:
    """Needs standings that are up to date. One that has been the champion is left to people, so a rollback holds."""
    if not settings.auto_promote or not (champion := current_champion(registry)):
        return None
    challengers = [
        (standing.lead - standing.lead_margin, record.submission_id, standing)
        for record in registry.records("deployed")
        if record.verdict == "ship" and record.crowning is None
        if (standing := record.standing) and standing.is_rated and standing.against_champion == "ahead"
        if standing.lead is not None and standing.lead_margin is not None
    ]
    if not challengers:
        return None
    _, challenger, standing = max(challengers)
    why = (
        f"it leads {champion.submission_id} by {standing.lead:.0f} ± {standing.lead_margin:.0f} points "
        f"after {standing.battles} battles"
    )
    return promote(registry, challenger, by=AUTOMATIC, why=why, replacing=champion.submission_id)
