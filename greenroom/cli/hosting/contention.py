"""Prefect answers 503 whenever two writes to its SQLite file cross, which a polling worker makes common.

Its Python client tries again seconds later, and its UI shows an error. The other write is over in
milliseconds, so the server tries again itself.
"""

import asyncio
import random

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ATTEMPTS = 12
_BUSY = 503


class RetryWhenBusy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received: list[Message] = []
        for attempt in range(1, _ATTEMPTS + 1):
            if await self._is_answered(scope, received, receive, send, may_retry=attempt < _ATTEMPTS):
                return
            await asyncio.sleep(random.uniform(0, 0.03 * attempt))

    async def _is_answered(
        self, scope: Scope, received: list[Message], receive: Receive, send: Send, *, may_retry: bool
    ) -> bool:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return True
        replay, is_busy = list(received), False

        async def receive_again() -> Message:
            if replay:
                return replay.pop(0)
            received.append(await receive())
            return received[-1]

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            is_busy = is_busy or (may_retry and message.get("status") == _BUSY)
            if not is_busy:
                await send(message)

        try:
            await self._app(dict(scope), receive_again, send_unless_busy)
        except Exception:
            # Starlette raises the error again after it has answered.
            if not is_busy:
                raise
        return not is_busy
