"""All of a service's routes, as one application."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from greenroom.errors import GreenroomError, describe
from greenroom.serving.http.chat import chat_routes
from greenroom.serving.http.door import Door
from greenroom.serving.http.errors import error_response, status_of
from greenroom.serving.http.openai import openai_routes
from greenroom.serving.service import Service
from greenroom.serving.stall import STALL_SECONDS, StallWatch


def create_app(service: Service, api_key: str | None, *, has_open_metrics: bool = False) -> Door:
    app = FastAPI(openapi_url=None)
    app.include_router(chat_routes(service))
    app.include_router(openai_routes(service))
    for kind in (HTTPException, GreenroomError, Exception):
        app.add_exception_handler(kind, _refuse)

    watch = StallWatch(service.metrics)

    @app.get("/health")
    async def health() -> dict[str, object]:
        if watch.is_stalled():
            raise HTTPException(
                503, f"The engine has had prompts for {STALL_SECONDS} s, and has written nothing."
            )
        return {"status": "ok", "gpu_counts": service.gpu_counts}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    open_paths = ("/health", "/metrics") if has_open_metrics else ("/health",)
    return Door(app, api_key, service.spec.max_requests, service.metrics, open_paths)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return error_response(path, error.status_code, error.detail, error.headers)
    return error_response(path, status_of(error), describe(error))
