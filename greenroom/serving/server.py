"""Running a service on a socket until it is told to stop."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from greenroom.errors import BadInputError
from greenroom.serving.memory import keep_few_kernels, release_freed_memory, reuse_freed_memory
from greenroom.serving.spec import ServiceSpec, find_folder

if TYPE_CHECKING:
    import uvicorn

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 5
# Longer than clients keep an idle connection, so that we never close one just as they reuse it.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port, and refuses connections until `serve` listens on it."""
    listener = None
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(
    spec: ServiceSpec,
    listener: socket.socket,
    *,
    is_network_guarded: bool = False,
    has_open_metrics: bool = False,
) -> None:
    host, port = listener.getsockname()[:2]
    api_key = None if is_network_guarded else required_key(host)
    find_folder(spec.model_path, with_weights=not spec.engine_url)
    # An orderly exit would wait for the thread that loads the models, and there is nothing to clean up yet.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)

    reuse_freed_memory()
    keep_few_kernels()
    # compressed-tensors draws progress bars, which would litter the log.
    os.environ.setdefault("TQDM_DISABLE", "1")
    # These imports take seconds, so they follow the checks. They make many objects and little garbage.
    gc.disable()
    import uvicorn

    from greenroom.serving.http.app import create_app
    from greenroom.serving.loading import load_service

    app = create_app(load_service(spec), api_key, has_open_metrics=has_open_metrics)
    os.environ.pop("HF_TOKEN", None)  # The reward model is in the Hub's cache now.
    signal.signal(signal.SIGINT, on_interrupt)
    # uvicorn drains first, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.enable()
    release_freed_memory()
    try:
        listener.listen()
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    logger.info("Serving %s at %s", spec.model_name, address_of(listener))
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    web_server(config).run([listener])


def web_server(config: "uvicorn.Config") -> "uvicorn.Server":
    """uvicorn's own looks ten times a second whether to stop, which is most of what it costs while idle."""
    import uvicorn

    class Server(uvicorn.Server):
        _wake: Callable[[], object] | None = None

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "should_exit" and self._wake:
                with suppress(RuntimeError):  # Its loop has ended.
                    self._wake()

        async def main_loop(self) -> None:
            woken = asyncio.Event()
            self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
            # A tick renews the Date header.
            while not await self.on_tick(0):
                with suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), 1)

    return Server(config)


def required_key(address: str) -> str | None:
    """The key that clients must send. Only a service on loopback may go without."""
    key = os.environ.get("GREENROOM_API_KEY", "").strip()
    if not key and not ipaddress.ip_address(address).is_loopback:
        raise BadInputError(
            f"Other machines can reach {address}. Set GREENROOM_API_KEY to the key that clients must send, "
            "or serve on 127.0.0.1."
        )
    return key or None


def _cannot_listen(host: str, port: int, error: Exception) -> BadInputError:
    cause = getattr(error, "strerror", None) or error
    return BadInputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another port or host.")
