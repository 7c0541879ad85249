"""Asking the champion for a reply, as its users would."""

import asyncio

from greenroom.conversations.conversation import Conversation, Message
from greenroom.registry.registry import Registry
from greenroom.routing.errors import RouteError
from greenroom.routing.route import CHAMPION
from greenroom.routing.router import Router

_ATTEMPTS = 3
_GREETING = Conversation(chat_history=(Message(sender="User", message="Hello! How is your day?"),))


async def why_champion_is_down(registry: Registry, pause_seconds: float = 2) -> str | None:
    """None if it answers. One failure may be a restart or a full queue, so it takes three."""
    async with Router(registry) as router:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * pause_seconds)
            try:
                await router.chat(CHAMPION, _GREETING)
                return None
            except RouteError as error:
                cause = str(error)
    return cause
