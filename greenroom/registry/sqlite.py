"""What the registry needs of SQLite: locks that are taken at once, and that no interrupt leaves held."""

import sqlite3
from typing import Any

import sqlalchemy as sa


def new_engine(url: sa.URL, wait_seconds: int) -> sa.Engine:
    # With no isolation level we begin transactions ourselves, so that they lock at once.
    options = {"factory": _Connection, "isolation_level": None, "timeout": wait_seconds}
    engine = sa.create_engine(url, connect_args=options)
    sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    return engine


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
