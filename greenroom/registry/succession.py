"""The line of champions, as the registry stores it."""

from collections.abc import Callable
from datetime import datetime

import sqlalchemy as sa
from pydantic import Field

from greenroom.registry import tables
from greenroom.registry.record import now
from greenroom.registry.registry import Registry
from greenroom.schema import Value

_NAME = "champions"
_is_ours = tables.platform.c.name == _NAME


class Promotion(Value):
    submission_id: str
    by: str
    why: str
    # Its verdict was not ship.
    forced: bool = False
    at: datetime = Field(default_factory=now)


# The champion comes first, then the one before it, and so on.
Line = tuple[Promotion, ...]


def read_line(registry: Registry) -> Line:
    with registry.database.reading() as connection:
        return _read(connection)


def change_line(registry: Registry, change: Callable[[Line], Line]) -> Line:
    """Apply `change` to the line as it is now. No other change comes in between."""
    with registry.database.writing() as connection:
        line = change(_read(connection))
        connection.execute(tables.platform.delete().where(_is_ours))
        stored = [promotion.model_dump(mode="json") for promotion in line]
        connection.execute(tables.platform.insert().values(name=_NAME, value=stored))
    return line


def _read(connection: sa.Connection) -> Line:
    """A submission that has been torn down can never serve again, so it has left the line."""
    stored = connection.scalar(sa.select(tables.platform.c.value).where(_is_ours)) or []
    line = [Promotion.model_validate(promotion) for promotion in stored]
    rows = tables.submissions.c
    standing = sa.select(rows.id).where(rows.id.in_(p.submission_id for p in line), rows.status != "torndown")
    ids = set(connection.scalars(standing)) if line else set()
    return tuple(promotion for promotion in line if promotion.submission_id in ids)
