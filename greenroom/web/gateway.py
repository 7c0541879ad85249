"""The gateway: the routes to every submission, the arena's API and the pages, and running them."""

import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.staticfiles import StaticFiles

from greenroom.errors import GreenroomError
from greenroom.pipeline.public_record import note_gateway
from greenroom.routing.router import Router
from greenroom.serving.server import KEEP_ALIVE_SECONDS, address_of, web_server
from greenroom.storage.registry.registry import Registry
from greenroom.storage.registry.rollouts import live_rollout
from greenroom.system.waiting import polling
from greenroom.web import auth
from greenroom.web.access import Tokens
from greenroom.web.api import battles, hooks, models
from greenroom.web.context import Context, Refresher
from greenroom.web.monitor import Monitor
from greenroom.web.pages import chat, choices, compare, leaderboard, rollout, submission, submit
from greenroom.web.responses import refuse

# Long enough for a reply at scale, and within the 30 s that Kubernetes gives a pod.
_DRAIN_SECONDS = 20


def create_app(registry: Registry, tokens: Tokens) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with Router(registry, monitor.note) as router:
            _ = router.reply_ids  # The first ever writes its key, which no request should wait for.
            app.state.context = Context(registry, router, Refresher(registry))
            with monitor.running():
                yield

    monitor = Monitor(registry)
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.state.tokens = tokens
    for module in (
        models,
        battles,
        hooks,
        leaderboard,
        submission,
        compare,
        choices,
        rollout,
        submit,
        chat,
        auth,
    ):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (HTTPException, GreenroomError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(ClientDisconnect, _on_disconnect)
    app.add_middleware(auth.AuthMiddleware, tokens=tokens, registry=registry)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(monitor.metrics.as_text(live_rollout(registry)), media_type=CONTENT_TYPE_LATEST)

    return app


def serve_gateway(listener: socket.socket, tokens: Tokens, on_listening: Callable[[], None]) -> None:
    """In the foreground."""
    server = _server(listener, Registry.open(), tokens)
    # uvicorn drains first, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener.listen()
    on_listening()
    server.run([listener])


@contextmanager
def serving_gateway(listener: socket.socket, registry: Registry, tokens: Tokens) -> Iterator[None]:
    """On a thread, beside other work."""
    server = _server(listener, registry, tokens)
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


def _server(listener: socket.socket, registry: Registry, tokens: Tokens) -> uvicorn.Server:
    note_gateway(registry, address_of(listener))
    config = uvicorn.Config(
        create_app(registry, tokens),
        log_level="warning",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return web_server(config)


async def _on_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=499)
