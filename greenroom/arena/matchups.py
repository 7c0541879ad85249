"""How one submission has fared against each of its opponents."""

from dataclasses import dataclass

import sqlalchemy as sa

from greenroom.registry import tables
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry, select_by_id

_rows, _battles = tables.submissions.c, tables.battles.c


@dataclass(frozen=True)
class Matchup:
    opponent: Record
    wins: int
    losses: int

    @property
    def win_ratio(self) -> float:
        return self.wins / (self.wins + self.losses)


def matchups(registry: Registry, submission_id: str, limit: int) -> list[Matchup]:
    """Those that it has met most come first."""
    with registry.database.reading() as connection:
        own = connection.scalar(sa.select(_rows.number).where(_rows.id == submission_id))
        has_won, count = _battles.winner == own, sa.func.count()
        opponent = sa.case((has_won, _battles.loser), else_=_battles.winner)
        met = sa.select(opponent.label("number"), sa.case((has_won, 1), else_=0).label("won"))
        each = met.where(has_won | (_battles.loser == own)).subquery()
        query = sa.select(_rows.id, sa.func.sum(each.c.won), count).join(each, each.c.number == _rows.number)
        rows = connection.execute(
            query.group_by(_rows.id).order_by(count.desc(), _rows.id).limit(limit)
        ).all()
        opponents = select_by_id(connection, [name for name, _, _ in rows])
    return [
        Matchup(record, wins, battles - wins)
        for record, (_, wins, battles) in zip(opponents, rows, strict=True)
    ]
