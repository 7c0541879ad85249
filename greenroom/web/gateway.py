"""The gateway's application, and running it beside other work."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from greenroom.waiting import polling
from greenroom.web import hooks


def create_app() -> FastAPI:
    app = FastAPI(title="Greenroom", docs_url=None, redoc_url=None)
    app.include_router(hooks.router)

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


@contextmanager
def serving_gateway(listener: socket.socket) -> Iterator[None]:
    server = uvicorn.Server(uvicorn.Config(create_app(), log_level="warning", timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        for _ in polling(30, "the gateway to start"):
            if server.started:
                break
        yield
    finally:
        server.should_exit = True
        thread.join()
