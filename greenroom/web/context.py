"""What the routes work with. All of it can be built again from the registry."""

import os
from dataclasses import dataclass

from starlette.requests import Request

from greenroom.registry.registry import Registry
from greenroom.routing.router import Router
from greenroom.web.refresher import Refresher


@dataclass(frozen=True)
class Context:
    registry: Registry
    router: Router
    refresher: Refresher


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
