"""Connections to the registry's database, which is brought up to date when it is opened."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.home import home, make_folder
from greenroom.registry import postgres, sqlite
from greenroom.registry.tables import SCHEMA_VERSION, metadata
from greenroom.registry.urls import parse_url

_LOCK_SECONDS = 30


def database_url() -> str:
    return os.environ.get("GREENROOM_DATABASE_URL") or f"sqlite:///{home() / 'registry.db'}"


class Database:
    def __init__(self, url: str, *, create: bool = True) -> None:
        """Without `create`, a SQLite file that is not there reads as empty, and stays absent."""
        parsed, self._this_thread = parse_url(url), threading.local()
        backend = parsed.get_backend_name()
        # For messages: a password can stand after the `?` too.
        self.name = str(parsed.set(drivername=backend, query={}))
        file = Path(str(parsed.database)) if backend == "sqlite" else None
        is_absent = file is not None and not create and not file.exists()
        if file is None:
            self._engine = postgres.shared_engine(parsed)
        else:
            self._engine = sqlite.new_engine(sa.make_url("sqlite://") if is_absent else parsed, _LOCK_SECONDS)
        if is_absent:
            metadata.create_all(self._engine)
            return
        if file is not None:
            make_folder(file.parent)
        if self._schema_version() != SCHEMA_VERSION:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Inside `writing` this is that transaction, so a change can depend on anything that it reads."""
        if transaction := getattr(self._this_thread, "transaction", None):
            yield transaction
            return
        with self._connected() as connection:
            yield connection

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                if connection.dialect.name == "postgresql":
                    postgres.limit_waiting(connection, _LOCK_SECONDS)
                yield connection
        except sa.exc.IntegrityError:
            raise
        except sa.exc.TimeoutError as error:
            raise TransientError(
                f"Every connection to the registry at {self.name} is busy. Try again."
            ) from error
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0].rstrip(".")
            what = f"The registry at {self.name} cannot be used: {cause}."
            if "is locked" in cause or "lock timeout" in cause:
                failure: GreenroomError = TransientError(
                    f"The registry at {self.name} has been locked by another process for {_LOCK_SECONDS} s. "
                    "Let that finish, or close whatever has a transaction open on it, and try again."
                )
            elif isinstance(error, sa.exc.OperationalError) or error.connection_invalidated:
                failure = TransientError(f"{what} Check that it is up, and has room.")
            else:
                failure = GreenroomError(what)
            raise postgres.refusal(what) or failure from error

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction beside which no other writes, so what it has read stays as it was read."""
        with self._connected() as connection:
            if connection.dialect.name == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                postgres.begin_writing(connection, _LOCK_SECONDS)
            try:
                self._this_thread.transaction = connection
                yield connection
            finally:
                self._this_thread.transaction = None
            try:
                connection.commit()
            except BaseException:
                # SQLite keeps the transaction, and so the lock, which the pool would hand to the next caller.
                connection.invalidate()
                raise

    def _schema_version(self) -> str | None:
        with self.reading() as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))  # type: ignore[no-any-return]

    def _migrate(self) -> None:
        # Importing Alembic takes as long as a whole `greenroom list`.
        from alembic import command, config, util

        settings = config.Config()
        settings.set_main_option("script_location", "greenroom.registry:migrations")
        with self.writing() as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                if not sa.inspect(connection).has_table("submissions"):
                    raise BadInputError(
                        f"{self.name} holds another program's tables. Give the registry a database of its own."
                    ) from None
                raise GreenroomError(
                    f"The registry at {self.name} was written by a newer Greenroom. Upgrade this one."
                ) from None
