"""The embedded Prefect server's process. Its arguments are the descriptors of bound sockets.

Its Python client tries again seconds later, and its UI shows an error. The other write is over in
milliseconds, so the server tries again itself.
"""

import asyncio
import fcntl
import gc
import os
import random
import socket
import sys
import threading
import time

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from greenroom.cli.hosting.embedded import is_unused, locked
from greenroom.cli.hosting.peers import OwnerOnlyProtocol, can_tell_users

_STOP_SECONDS = 15


_ATTEMPTS = 12
_BUSY = 503


def _stop_when_unused(server: uvicorn.Server) -> None:
    while True:
        time.sleep(0.2)
        with locked("door", fcntl.LOCK_EX | fcntl.LOCK_NB) as has_door:
            if has_door and is_unused():
                # Task runs arrive as events, and the last ones are still being recorded.
                time.sleep(1)
                server.should_exit = True
                # The door stays shut until this process is gone.
                time.sleep(_STOP_SECONDS)
                os._exit(1)


def main(descriptors: list[int]) -> None:
    # The import makes very many objects and little garbage.
    gc.disable()
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    # A page can also give its own host name a loopback address, and is then of the same origin.
    app = TrustedHostMiddleware(RetryWhenBusy(create_app(final=True)), ["127.0.0.1", "localhost"])
    gc.freeze()
    gc.enable()
    is_owners_only = not get_current_settings().server.api.auth_string and can_tell_users()
    protocol = OwnerOnlyProtocol if is_owners_only else AutoHTTPProtocol
    server = uvicorn.Server(
        uvicorn.Config(app, http=protocol, log_level="warning", timeout_graceful_shutdown=3)
    )
    threading.Thread(target=_stop_when_unused, args=(server,), daemon=True).start()
    server.run([socket.socket(fileno=descriptor) for descriptor in descriptors])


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


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
