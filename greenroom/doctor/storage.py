"""Whether the registry and the store can be written."""

import uuid

import sqlalchemy as sa

from greenroom.errors import GreenroomError
from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.settings import Settings
from greenroom.store.factory import open_store


def check_database() -> str:
    database = Registry.open().database
    with database.writing() as connection:
        # It changes no row, but takes the right to.
        connection.execute(tables.platform.delete().where(sa.false()))
    return f"{database.name} is up to date, and can be written."


def check_store(settings: Settings) -> str:
    """Does once each thing that a run will do, under a prefix of its own."""
    store, prefix, data = open_store(settings), f"doctor/{uuid.uuid4().hex}", uuid.uuid4().bytes
    place = settings.store.resolved().location
    with store.lock("doctor"):
        store.write(f"{prefix}/written", data)
        try:
            store.link(f"{prefix}/written", f"{prefix}/copied")
            is_faithful = store.read(f"{prefix}/copied") == data and len(store.list(prefix)) == 2
        finally:
            store.delete(prefix)
    if not is_faithful or store.list(prefix):
        raise GreenroomError(
            f"{place} does not give back what was just written there. Use a consistent store."
        )
    return f"{place} can be written, read, listed, locked and deleted from."
