"""Clients whose secrets are in a Prefect block, for a library that never imports Prefect.

Settings name such a block and hold no secret, so a record's copy of them still finds its client months later. The
entry point of a process (a command, a flow or the package job) says who reads the block, with `set_supplier`.
Where settings name no block, the library makes the client from the environment, and needs no supplier.
"""

from collections.abc import Callable
from typing import Any

from greenroom.errors import GreenroomError

# From the store's or the target's settings to its client.
Supplier = Callable[[Any], Any]

_supplier: Supplier | None = None


def set_supplier(supplier: Supplier) -> None:
    global _supplier
    _supplier = supplier


def from_block(settings: object) -> Any:
    """Reads the block anew each time, so asking again renews credentials that have expired or changed."""
    if _supplier is None:
        raise GreenroomError("These settings name a Prefect block, which only a flow or a command can read.")
    return _supplier(settings)
