"""The line of champions, as the registry stores it."""

from collections.abc import Callable
from datetime import datetime

import sqlalchemy as sa
from pydantic import Field

from greenroom.formats.schema import FrozenModel
from greenroom.storage.records.record import now
from greenroom.storage.registry import tables
from greenroom.storage.registry.platform import read_value, write_value
from greenroom.storage.registry.registry import Registry

_NAME = "champions"
_rows = tables.submissions.c
_NOT_TORN_DOWN = sa.select(_rows.id).where(
    _rows.id.in_(sa.bindparam("ids", expanding=True)), _rows.status != "torndown"
)


class Promotion(FrozenModel):
    submission_id: str
    by: str
    why: str
    # It needed --force.
    forced: bool = False
    at: datetime = Field(default_factory=now)


# The champion comes first, then the one before it, and so on.
Line = tuple[Promotion, ...]


def read_line(registry: Registry) -> Line:
    with registry.database.reading() as connection:
        return _read(connection)


def champion_id(registry: Registry) -> str | None:
    return next((promotion.submission_id for promotion in read_line(registry)), None)


def change_line(registry: Registry, change: Callable[[Line], Line]) -> Line:
    """Apply `change` to the line as it is now. No other change comes in between."""
    with registry.database.writing() as connection:
        line = change(_read(connection))
        write_value(connection, _NAME, [promotion.model_dump(mode="json") for promotion in line])
    return line


def _read(connection: sa.Connection) -> Line:
    """A submission that has been torn down can never serve again, so it has left the line."""
    line = [Promotion.model_validate(promotion) for promotion in read_value(connection, _NAME) or []]
    ids = set(connection.scalars(_NOT_TORN_DOWN, {"ids": [p.submission_id for p in line]})) if line else set()
    return tuple(promotion for promotion in line if promotion.submission_id in ids)
