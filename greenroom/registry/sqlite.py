"""What the registry needs of SQLite: readers that block no one, and locks that no interrupt leaves held."""

import sqlite3
from contextlib import suppress
from typing import Any

import sqlalchemy as sa


def new_engine(url: sa.URL, wait_seconds: int) -> sa.Engine:
    # With no isolation level we begin transactions ourselves, so that they lock at once.
    options = {"factory": _Connection, "isolation_level": None, "timeout": wait_seconds}
    # A connection costs little, and no reader should wait for one behind writers that wait for the lock.
    pool = {"max_overflow": -1} if url.database else {}
    engine = sa.create_engine(url, connect_args=options, **pool)
    sa.event.listen(engine, "connect", _set_up)
    return engine


def _set_up(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    # The file keeps this mode. Of two that change it at once, one is refused, and needs do no more.
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode = WAL").close()
    # Or the log would stay as large as the largest import.
    connection.execute("PRAGMA journal_size_limit = 16000000").close()


class _Connection(sqlite3.Connection):
    """A cursor with unread rows keeps its lock, even once its connection is rolled back or closed.

    The traceback of Ctrl-C or of a cancellation keeps such a cursor, so the clean-up would wait for itself.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Not a WeakSet: an interrupt that lands in its callback is lost.
        self._cursors: list[sqlite3.Cursor] = []

    def cursor(self, *arguments: Any) -> Any:
        self._cursors.append(cursor := super().cursor(*arguments))
        return cursor

    def commit(self) -> None:
        self._close_cursors()
        super().commit()

    def rollback(self) -> None:
        self._close_cursors()
        super().rollback()

    def close(self) -> None:
        self._close_cursors()
        super().close()

    def _close_cursors(self) -> None:
        for cursor in self._cursors:
            cursor.close()
        self._cursors.clear()
