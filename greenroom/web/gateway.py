"""The gateway's application: the routes to every submission, the arena's API, the webhook and the pages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.staticfiles import StaticFiles

from greenroom.errors import GreenroomError
from greenroom.registry.registry import Registry
from greenroom.routing.router import Router
from greenroom.web.access import Tokens
from greenroom.web.api import battles, hooks, models
from greenroom.web.context import Context
from greenroom.web.failures import refuse
from greenroom.web.guard import Guard
from greenroom.web.pages import battle, chat, leaderboard, login, submission, submit
from greenroom.web.refresher import Refresher


def create_app(registry: Registry, tokens: Tokens) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with Router(registry) as router:
            app.state.context = Context(registry, router, Refresher(registry))
            yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.state.tokens = tokens
    for module in (models, battles, hooks, leaderboard, submission, submit, chat, battle, login):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (HTTPException, GreenroomError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(ClientDisconnect, _nobody_listens)
    app.add_middleware(Guard, tokens=tokens, registry=registry)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=499)
