"""The sessions that were signed out before their time. They are in the registry, so that every replica knows."""

import time

from greenroom.registry import tables
from greenroom.registry.platform import read_value, write_value
from greenroom.registry.registry import Registry

_ENDED = "signed-out:"


def end_session(registry: Registry, session: str) -> None:
    names = tables.platform.c.name
    with registry.database.writing() as connection:
        # A name goes on with the session's expiry, after which it need not be remembered.
        expired = names.startswith(_ENDED) & (names < f"{_ENDED}{int(time.time())}")
        connection.execute(tables.platform.delete().where(expired))
        write_value(connection, _name(session), True)


def has_ended(registry: Registry, session: str) -> bool:
    with registry.database.reading() as connection:
        return bool(read_value(connection, _name(session)))


def _name(session: str) -> str:
    """Without the signature."""
    return _ENDED + session.rpartition(".")[0]
