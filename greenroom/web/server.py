"""Running the gateway: in the foreground, or beside other work."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from greenroom.registry.registry import Registry
from greenroom.serving.server import KEEP_ALIVE_SECONDS
from greenroom.waiting import polling
from greenroom.web.access import Tokens
from greenroom.web.gateway import create_app

# Long enough for a reply at scale, and within the 30 s that Kubernetes gives a pod.
_DRAIN_SECONDS = 20


def serve_gateway(listener: socket.socket, tokens: Tokens, on_listening: Callable[[], None]) -> None:
    server = _server(Registry.open(), tokens)
    # uvicorn drains first, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener.listen()
    on_listening()
    server.run([listener])


@contextmanager
def serving_gateway(listener: socket.socket, registry: Registry, tokens: Tokens) -> Iterator[None]:
    server = _server(registry, tokens)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        for _ in polling(60, "the gateway to start", every=0.02):
            if server.started:
                break
        yield
    finally:
        server.should_exit = True
        thread.join()


def _server(registry: Registry, tokens: Tokens) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(registry, tokens),
        log_level="warning",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)
