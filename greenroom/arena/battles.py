"""Counting battles, each once, and reading them back."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from greenroom.arena.admission import admit_by_force, refusal_to_admit
from greenroom.arena.battle import Battle
from greenroom.errors import BadInputError
from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.registry.usage import mark_used

# In one transaction. A long import takes many, so that votes are not kept waiting.
_BATCH = 10_000

_rows, _battles = tables.submissions.c, tables.battles.c


class BadBattleError(BadInputError):
    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


@dataclass(frozen=True)
class Counted:
    counted: int
    repeated: int


def add_battles(
    registry: Registry, battles: Sequence[Battle], *, forced_by: str | None = None, override: str = "--force"
) -> Counted:
    """If one battle is refused, none counts. A known `battle_id` is passed over, whatever it now says."""
    entrants = check_battles(registry, battles, is_forced=bool(forced_by), override=override)
    for name, entrant in entrants.items():
        if forced_by and not entrant.is_admitted:
            admit_by_force(registry, name, by=forced_by)
    numbers = {name: entrant.number for name, entrant in entrants.items()}
    counted = 0
    for start in range(0, len(battles), _BATCH):
        rows = [
            {
                "battle_id": battle.battle_id or uuid.uuid4().hex,
                "winner": numbers[battle.winner],
                "loser": numbers[battle.loser],
                "time": time.time(),
                "texts": battle.texts,
            }
            for battle in battles[start : start + _BATCH]
        ]
        with registry.database.writing() as connection:
            insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
            statement = insert(tables.battles).on_conflict_do_nothing(index_elements=["battle_id"])
            added = connection.execute(statement.returning(_battles.winner, _battles.loser), rows).all()
            mark_used(connection, _rows.number.in_({number for pair in added for number in pair}))
        counted += len(added)
    return Counted(counted, len(battles) - counted)


def winner_of(registry: Registry, battle_id: str) -> str | None:
    query = sa.select(_rows.id).where(_rows.number == _battles.winner, _battles.battle_id == battle_id)
    with registry.database.reading() as connection:
        return connection.scalar(query)  # type: ignore[no-any-return]


def exported_battles(registry: Registry, *, only_with_texts: bool = False) -> Iterator[dict[str, object]]:
    """Oldest first. No connection is held between batches, so a slow reader blocks nobody."""
    won, lost = tables.submissions.alias(), tables.submissions.alias()
    query = (
        sa.select(_battles.number, _battles.battle_id, won.c.id, lost.c.id, _battles.time, _battles.texts)
        .join(won, won.c.number == _battles.winner)
        .join(lost, lost.c.number == _battles.loser)
        .where(_battles.texts.is_not(None) if only_with_texts else sa.true())
        .order_by(_battles.number)
        .limit(_BATCH)
    )
    last = 0
    while True:
        with registry.database.reading() as connection:
            rows = connection.execute(query.where(_battles.number > last)).all()
        if not rows:
            return
        for _, battle_id, winner, loser, at, texts in rows:
            when = datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
            yield {"battle_id": battle_id, "winner": winner, "loser": loser, "time": when, **(texts or {})}
        last = rows[-1].number


def check_battles(
    registry: Registry, battles: Sequence[Battle], *, is_forced: bool, override: str = "--force"
) -> dict[str, sa.Row[str, int, bool]]:
    """Refuse the first that cannot count. Returns `number` and `is_admitted` of each submission that is named."""
    names = list({name for battle in battles for name in (battle.winner, battle.loser)})
    query = sa.select(_rows.id, _rows.number, _rows.is_admitted)
    with registry.database.reading() as connection:
        known = {
            row.id: row
            for start in range(0, len(names), _BATCH)
            for row in connection.execute(query.where(_rows.id.in_(names[start : start + _BATCH])))
        }
    for index, battle in enumerate(battles):
        if battle.winner == battle.loser:
            raise BadBattleError(index, f"{battle.winner} is both the winner and the loser.")
        for name in (battle.winner, battle.loser):
            if name not in known:
                raise BadBattleError(index, registry.why_unknown(name))
            if not known[name].is_admitted and not is_forced:
                raise BadBattleError(index, refusal_to_admit(registry.get(name), override))
    return known
