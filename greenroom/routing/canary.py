"""Asking the champion for a reply, as its users would."""

import asyncio

from greenroom.conversations.conversation import Conversation, Message
from greenroom.registry.registry import Registry
from greenroom.registry.succession import champion_id
from greenroom.routing.errors import RouteError
from greenroom.routing.router import Router

_ATTEMPTS = 3
_GREETING = Conversation(chat_history=(Message(sender="User", message="Hello! How is your day?"),))


async def why_champion_is_down(registry: Registry, pause_seconds: float = 2) -> str | None:
    """None if it answers. One failure may be a restart or a full queue, so it takes three."""
    async with Router(registry) as router:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * pause_seconds)
            try:
                # By its id, or the previous champion would answer for it.
                await router.chat(str(champion_id(registry)), _GREETING)
                return None
            except RouteError as error:
                cause = str(error)
    return cause
