"""When each submission last had a battle or a request."""

import time
from datetime import UTC, datetime

import sqlalchemy as sa

from greenroom.registry import tables
from greenroom.registry.registry import Registry

RESOLUTION_SECONDS = 60

_rows = tables.submissions.c


def mark_used(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    is_due = sa.func.coalesce(_rows.used_at, 0) < time.time() - RESOLUTION_SECONDS
    connection.execute(tables.submissions.update().where(which, is_due).values(used_at=time.time()))


def note_use(registry: Registry, submission_id: str) -> None:
    with registry.database.writing() as connection:
        mark_used(connection, _rows.id == submission_id)


def note_use_at(registry: Registry, submission_id: str, at: float) -> None:
    is_later = sa.func.coalesce(_rows.used_at, 0) < at
    with registry.database.writing() as connection:
        connection.execute(
            tables.submissions.update().where(_rows.id == submission_id, is_later).values(used_at=at)
        )


def last_used(registry: Registry, submission_id: str) -> datetime | None:
    with registry.database.reading() as connection:
        at = connection.scalar(sa.select(_rows.used_at).where(_rows.id == submission_id))
    return None if at is None else datetime.fromtimestamp(at, UTC)
