"""The embedded Prefect server's process. Its arguments are the descriptors of bound sockets."""

import asyncio
import fcntl
import gc
import logging
import os
import random
import socket
import sqlite3
import struct
import sys
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from greenroom.cli.hosting.embedded import START_STOP_LOCK, is_unused, locked, prefect_home
from greenroom.serving.server import web_server

_STOP_SECONDS = 15
_EVENT_SECONDS, _ACTION_SECONDS = 5, 15
_ACTION_RETRIES = 3
_ATTEMPTS = 12
_BUSY = 503
# Another version's server runs as it comes.
_KNOWN_PREFECT = "3.9."
_DOCKET_TICK, _SWEEP_OF_TRIGGERS = timedelta(seconds=2), timedelta(seconds=30)

# From Linux's sock_diag(7). Asking for one socket takes 0.2 ms, and reading /proc/net/tcp takes 14.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST, _ESTABLISHED, _ANY = 4, 20, 1, 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")
_ANSWER = struct.Struct("=4xH10xxB62xI")  # The message's type, and the socket's state and user.
_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n"
    b"This Prefect server answers only the user who started it. To share it, give it a password with "
    b"PREFECT_SERVER_API_AUTH_STRING.\n"
)


def main(descriptors: list[int]) -> None:
    if _is_for_up():
        compact(prefect_home() / "prefect.db")
    # The import makes very many objects and little garbage.
    gc.disable()
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    # A page can also give its own host name a loopback address, and is then of the same origin.
    app = TrustedHostMiddleware(RetryWhenBusy(create_app(final=True)), ["127.0.0.1", "localhost"])
    logging.getLogger("prefect.server.utilities.messaging.memory").addFilter(_hide_webhook_url)
    if _is_for_up():
        _slow_down_polls()
    gc.freeze()
    gc.enable()
    is_owners_only = not get_current_settings().server.api.auth_string and can_tell_users()
    protocol = OwnerOnlyProtocol if is_owners_only else AutoHTTPProtocol
    config = uvicorn.Config(app, http=protocol, log_level="warning", timeout_graceful_shutdown=3)
    server = web_server(config)
    threading.Thread(target=_stop_when_unused, args=(server,), daemon=True).start()
    server.run([socket.socket(fileno=descriptor) for descriptor in descriptors])


def _is_for_up() -> bool:
    """A command waits for its server to start and to end. That of `up` must cost little over months."""
    return os.environ.get("PREFECT_SERVER_UI_ENABLED") == "True"


def _slow_down_polls() -> None:
    """Those for which Prefect has no setting. They take 1% of a core, and no request or event waits for them."""
    if not (version("prefect").startswith(_KNOWN_PREFECT) and find_spec("burner_redis")):
        return
    workers = import_module("prefect.server.api.background_workers")
    triggers = import_module("prefect.server.events.triggers")
    subscriber = import_module("burner_redis.pubsub").PubSub

    async def get_message(
        self: Any, ignore_subscribe_messages: bool = False, timeout: float | None = 0
    ) -> Any:
        """Docket awaits cancellations of background tasks here, which wakes a thread ten times a second."""
        if (message := await get_at_once(self, ignore_subscribe_messages, 0)) is None and timeout != 0:
            await asyncio.sleep(_DOCKET_TICK.total_seconds())
        return message

    get_at_once, subscriber.get_message = subscriber.get_message, get_message
    vars(workers)["Worker"] = partial(
        workers.Worker, minimum_check_interval=_DOCKET_TICK, scheduling_resolution=_DOCKET_TICK
    )
    vars(triggers)["consumer"] = partial(triggers.consumer, periodic_granularity=_SWEEP_OF_TRIGGERS)


def compact(database: Path) -> None:
    """SQLite keeps the room of deleted rows, such as the runs that an earlier release piled up."""
    with (
        suppress(sqlite3.Error),  # There is none yet, or no room for its copy.
        closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=rw", uri=True)) as connection,
    ):
        [(free, whole)] = connection.execute("SELECT * FROM pragma_freelist_count, pragma_page_count")
        if free > whole / 2:
            connection.execute("VACUUM")


class RetryWhenBusy:
    """Prefect answers 503 whenever two writes to its SQLite file cross, which a polling worker makes common.

    Its Python client tries again seconds later, and its UI shows an error. The other write is over in
    milliseconds, so the server tries again itself.
    """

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


class OwnerOnlyProtocol(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
    """Keeps the machine's other users off the port. Prefect's API would give them the Hub token."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._is_refused = not self.client or user_of(self.client, self.server) not in (0, os.geteuid())

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            self.transport.write(_REFUSAL)
            self.transport.close()
        else:
            super().data_received(data)


def can_tell_users() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return user_of(client.getsockname(), listener.getsockname()) == os.geteuid()


def user_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """None once the client has closed its end, which then belongs to nobody, and anywhere but on Linux."""
    hosts = (socket.inet_aton(client[0]), socket.inet_aton(server[0]))
    request = (
        struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
        + struct.pack("!HH16s16s", client[1], server[1], *hosts)
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    with (
        suppress(AttributeError, OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _IS_REQUEST) + request)
        kind, state, user = _ANSWER.unpack_from(kernel.recv(4096))
        return user if (kind, state) == (_BY_FAMILY, _ESTABLISHED) else None
    return None


def _hide_webhook_url(record: logging.LogRecord) -> bool:
    """Prefect logs a webhook's refusal with its URL, which is a secret."""
    if record.exc_info and isinstance(error := record.exc_info[1], httpx.HTTPError):
        cause = (
            error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        )
        record.msg, record.args, record.exc_info = (
            "A request to %s failed: %s",
            (error.request.url.host, cause),
            None,
        )
    return True


def _await_queues() -> None:
    """The last events are still being recorded, and the notifications that they set off are still being sent."""
    from prefect.server.utilities.messaging.memory import METRICS

    events, actions = METRICS["events"], METRICS["actions"]
    began = time.monotonic()
    while (seconds := time.monotonic() - began) < _ACTION_SECONDS:
        time.sleep(0.25)
        has_events = seconds < _EVENT_SECONDS and events["consumed"] < events["published"]
        given_up = actions["retried"] // _ACTION_RETRIES
        if not has_events and actions["consumed"] + given_up >= actions["published"]:
            return


def _stop_when_unused(server: uvicorn.Server) -> None:
    seconds = 1 if _is_for_up() else 0.2
    while True:
        time.sleep(seconds)
        with locked(START_STOP_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB) as has_lock:
            if has_lock and is_unused():
                _await_queues()
                server.should_exit = True
                # We keep the lock until this process is gone.
                time.sleep(_STOP_SECONDS)
                os._exit(1)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
