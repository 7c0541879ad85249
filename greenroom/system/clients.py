"""Clients whose secrets are in a Prefect block, for a library that never imports Prefect.

Settings name such a block and hold no secret, so a record's copy of them still finds its client months later.
Where settings name no block, the library makes the client from the environment, and Prefect is not needed.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from greenroom.errors import GreenroomError

Supplier = Callable[[Any], Any]
F = TypeVar("F", bound=Supplier)

_suppliers: dict[type, Supplier] = {}
_openers: list[Callable[[], object]] = []
_opening = threading.Lock()


def supplies(kind: type) -> Callable[[F], F]:
    """For greenroom.blocks: marks the function that makes the client for this kind of settings."""

    def register(supplier: F) -> F:
        _suppliers[kind] = supplier
        return supplier

    return register


def on_first_need(open_blocks: Callable[[], object]) -> None:
    """For a command that runs no flow: how to reach Prefect and import greenroom.blocks, should it have to."""
    _openers[:] = [open_blocks]


def from_block(settings: object) -> Any:
    """Reads the block anew each time, so asking again renews credentials that have expired or changed."""
    with _opening:
        if type(settings) not in _suppliers and _openers:
            _openers[0]()
    if type(settings) not in _suppliers:
        raise GreenroomError("These settings name a Prefect block. Import greenroom.blocks to have it read.")
    return _suppliers[type(settings)](settings)
