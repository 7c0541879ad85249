"""Updating the ratings beside the requests, so that no page waits long for a large arena."""

import asyncio
import importlib
import logging
import time

from greenroom.arena.scoreboard import rated_battles, update_ratings
from greenroom.errors import GreenroomError
from greenroom.registry.registry import Registry

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.15
# From this many battles, an update takes longer than that.
_MANY_BATTLES = 100_000
# After a slow update comes a rest this many times as long, which leaves the gateway to its chats.
_REST = 4


class Refresher:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._resting_until = 0.0
        self._running: asyncio.Task[None] | None = None
        importlib.import_module("greenroom.arena.rating")  # Now, and not during the first page.

    async def catch_up(self) -> None:
        """Waits for the update only where it is quick."""
        is_large = await asyncio.to_thread(rated_battles, self._registry) >= _MANY_BATTLES
        if (self._running and not self._running.done()) or time.monotonic() < self._resting_until:
            return
        self._running = asyncio.create_task(self._update(is_large))
        if not is_large:
            await asyncio.wait([self._running], timeout=_PATIENCE_SECONDS)

    async def _update(self, is_large: bool) -> None:
        if is_large:
            await asyncio.sleep(_PATIENCE_SECONDS)  # The page that asked goes first.
        began = time.monotonic()
        try:
            has_changed = await asyncio.to_thread(update_ratings, self._registry)
        except GreenroomError as error:
            logger.warning("The ratings could not be updated. %s", error)
            return
        if has_changed and (took := time.monotonic() - began) > _PATIENCE_SECONDS:
            self._resting_until = time.monotonic() + _REST * took
