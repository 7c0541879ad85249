"""What the registry needs of PostgreSQL: a pool, one writer at a time, and errors in words."""

import functools
import re
from typing import Any

import sqlalchemy as sa

from greenroom.errors import BadInputError, GreenroomError

# Any number that is the same in every process. An advisory lock belongs to one database.
_WRITER = 0x6772_6565_6E72

_REMEDIES = {
    "password authentication failed|no password supplied|role .* does not exist": (
        "Correct the user and password in GREENROOM_DATABASE_URL."
    ),
    "database .* does not exist": "Create it with `createdb`, or correct GREENROOM_DATABASE_URL.",
    "permission denied": "Make that user the database's owner.",
    "no pg_hba.conf entry": "Allow this machine in the server's pg_hba.conf, or add ?sslmode=require.",
    "invalid connection option|invalid .* value": "Correct what follows `?` in GREENROOM_DATABASE_URL.",
}


@functools.cache
def shared_engine(url: sa.URL) -> sa.Engine:
    """One pool for the process, however often the registry is opened: a server has few connections to give."""
    defaults: dict[str, Any] = {"connect_timeout": 10, "application_name": "greenroom"}
    engine = sa.create_engine(
        url,
        # A writer must see what the one before it committed while it waited.
        isolation_level="READ COMMITTED",
        pool_pre_ping=True,
        # Prepared statements do not survive a pooler such as PgBouncer.
        connect_args={"prepare_threshold": None} | {k: v for k, v in defaults.items() if k not in url.query},
    )
    sa.event.listen(engine, "before_cursor_execute", _without_nul, retval=True)
    return engine


def limit_waiting(connection: sa.Connection, wait_seconds: int) -> None:
    """For this transaction, as a pooler keeps no setting longer. A reader too can meet a lock, on a table."""
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{wait_seconds}s'")


def begin_writing(connection: sa.Connection, wait_seconds: int) -> None:
    """As SQLite's BEGIN IMMEDIATE. Row locks cannot guard a row that is not there yet, such as the next version."""
    # The server ends a writer that has gone silent, which would otherwise hold up all the others for hours.
    connection.exec_driver_sql(
        f"SET LOCAL idle_in_transaction_session_timeout = '{4 * wait_seconds}s'; "
        f"SELECT pg_advisory_xact_lock({_WRITER})"
    )


def refusal(what: str) -> GreenroomError | None:
    """For the server's answers that no retry will change."""
    remedy = next((remedy for answer, remedy in _REMEDIES.items() if re.search(answer, what)), None)
    return BadInputError(f"{what} {remedy}") if remedy else None


def _without_nul(_c: Any, _k: Any, statement: str, values: Any, *_: Any) -> tuple[str, Any]:
    """PostgreSQL's text cannot hold NUL, and a log line or a name that someone typed can."""

    def cleaned(row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        return {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in row.items()}

    return statement, [cleaned(row) for row in values] if isinstance(values, list) else cleaned(values)
