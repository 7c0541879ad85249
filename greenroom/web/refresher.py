"""Updating the ratings beside the requests, so that no page waits long for a large arena."""

import asyncio
import importlib
import logging
import time

from greenroom.arena.scoreboard import update_ratings
from greenroom.errors import GreenroomError
from greenroom.registry.registry import Registry

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.15
# After a slow update comes a rest this many times as long, which leaves the gateway to its chats.
_REST = 4


class Refresher:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._resting_until = 0.0
        self._running: asyncio.Task[bool] | None = None
        importlib.import_module("greenroom.arena.rating")  # Now, and not during the first page.

    async def catch_up(self) -> bool:
        """Whether the stored standings are sure to count every battle so far."""
        if (self._running and not self._running.done()) or time.monotonic() < self._resting_until:
            return False
        self._running = running = asyncio.create_task(asyncio.to_thread(self._update))
        await asyncio.wait([running], timeout=_PATIENCE_SECONDS)
        return running.done() and running.result()

    def _update(self) -> bool:
        began = time.monotonic()
        try:
            has_changed = update_ratings(self._registry)
        except GreenroomError as error:
            logger.warning("The ratings could not be updated. %s", error)
            return False
        if has_changed and (took := time.monotonic() - began) > _PATIENCE_SECONDS:
            self._resting_until = time.monotonic() + _REST * took
        return True
