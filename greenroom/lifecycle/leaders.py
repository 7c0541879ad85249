"""The best-rated submissions. Nothing automatic retires them."""

import sqlalchemy as sa

from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.registry.succession import champion_id

_rows, _standings = tables.submissions.c, tables.standings.c
_RANKED = (
    sa.select(_rows.id, _standings.group, _standings.rank)
    .select_from(tables.submissions.join(tables.standings))
    .where(_rows.status.in_(("deployed", "inactive")), _standings.rank.is_not(None))
)


def leaders(registry: Registry) -> set[str]:
    """The first of each group that can still be served, unless it is level with the champion."""
    with registry.database.reading() as connection:
        ranked = {name: (group, rank) for name, group, rank in connection.execute(_RANKED)}
    best = dict(sorted(ranked.values(), reverse=True))
    champions_place = ranked.get(champion_id(registry) or "")
    return {name for name, place in ranked.items() if place[1] == best[place[0]] and place != champions_place}
