"""What the routes work with. All of it can be built again from the registry."""

import asyncio
import os
from dataclasses import dataclass, field

from starlette.requests import Request

from greenroom.registry.registry import Registry
from greenroom.routing.router import Router
from greenroom.web.refresher import Refresher


@dataclass(frozen=True)
class Context:
    registry: Registry
    router: Router
    refresher: Refresher
    # The registry takes one writer at a time. A burst of votes waits here, and leaves the threads to chats.
    counting: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


def context_of(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


def has_prefect() -> bool:
    return bool(os.environ.get("PREFECT_API_URL"))


def registry_for_changes(request: Request) -> Registry:
    """Where there is a Prefect server, it hears of the changes."""
    if not has_prefect():
        return context_of(request).registry
    from greenroom.flows.runtime.events import open_registry

    return open_registry()
