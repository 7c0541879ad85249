"""Asking any deployed submission, blend or `champion` by name. It keeps nothing that a replica would need."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Self, TypeVar

from greenroom.conversations.conversation import Conversation
from greenroom.registry.platform import last_seen
from greenroom.registry.registry import Registry
from greenroom.registry.usage import RESOLUTION_SECONDS, note_use
from greenroom.routing import dialects
from greenroom.routing.blending import Blender
from greenroom.routing.connections import Connections, Json
from greenroom.routing.dialects import Dialect
from greenroom.routing.errors import RouteError
from greenroom.routing.route import Route, Upstream, find_route, find_stand_in

T = TypeVar("T")

_SETTINGS_SECONDS = 2
_MOST_ROUTES = 3


class Router:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._connections = Connections()
        self._blender = Blender(self._connections)
        self._timeout, self._timeout_expiry = 0.0, 0.0
        self._next_note: dict[str, float] = {}
        # No request waits for its turn to write.
        self._noting = ThreadPoolExecutor(1, thread_name_prefix="usage")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connections.close()
        await asyncio.to_thread(self._noting.shutdown)

    async def chat(self, name: str, conversation: Conversation) -> Json:
        return await self.answer(name, dialects.CHAT, conversation.model_dump(mode="json"))

    async def answer(self, name: str, dialect: Dialect, body: Json) -> Json:
        return await self._following(name, lambda route: self._answer(route, dialect, body))

    async def stream(self, name: str, dialect: Dialect, body: Json) -> AsyncGenerator[bytes]:
        """Server-sent events. Until the first, a member that fails is skipped."""
        first, rest = await self._following(name, lambda route: self._begin(route, dialect, body))
        async with aclosing(rest):
            yield first
            async for events in rest:
                yield events

    async def ready_route(self, name: str) -> Route:
        """The route by which a request would be answered now. It does not count as use."""

        async def check(route: Route) -> Route:
            await self._blender.any_member(route, self._connections.check_health, None)
            return route

        return await self._following(name, check, partial(find_route, self.registry))

    async def _following(
        self, name: str, ask: Callable[[Route], Awaitable[T]], look_up: Callable[[str], Route] | None = None
    ) -> T:
        """After an outage, the request goes to where the name leads by then, or else to its stand-in."""
        look_up = look_up or self._look_up
        route = await asyncio.to_thread(look_up, name)
        failures: dict[Route, RouteError] = {}
        while True:
            try:
                return await ask(route)
            except RouteError as error:
                if not error.is_outage:
                    raise
                failures[route] = error
            route = await asyncio.to_thread(look_up, name)
            # One whose queue is full is not down.
            if route in failures and failures[route].status != 429:
                stand_in = await asyncio.to_thread(find_stand_in, self.registry, name)
                route = stand_in or route
            if route in failures or len(failures) == _MOST_ROUTES:
                raise next(iter(failures.values()))

    def _look_up(self, name: str) -> Route:
        route, now = find_route(self.registry, name), time.monotonic()
        if now >= self._timeout_expiry:
            self._timeout = last_seen(self.registry).settings.arena.request_timeout
            self._timeout_expiry = now + _SETTINGS_SECONDS
        if now >= self._next_note.get(route.submission_id, 0):
            self._next_note[route.submission_id] = now + RESOLUTION_SECONDS
            self._noting.submit(note_use, self.registry, route.submission_id)
        return route

    async def _answer(self, route: Route, dialect: Dialect, body: Json) -> Json:
        def ask(upstream: Upstream) -> Awaitable[Json]:
            path, addressed = _addressed(upstream, dialect, body)
            return self._connections.post(upstream, path, addressed, self._timeout, dialect.replies_key)

        if route.scorers is not None and dialect.questions:
            answer = await self._blender.best_member(route, dialect, body, ask, self._timeout)
        else:
            answer = await self._blender.any_member(route, ask, body.get("seed"))
        if route.is_blend and dialect.name_key:
            return answer | {dialect.name_key: route.submission_id, "member": answer.get(dialect.name_key)}
        return answer

    async def _begin(self, route: Route, dialect: Dialect, body: Json) -> tuple[bytes, AsyncGenerator[bytes]]:
        async def begun(events: AsyncGenerator[bytes]) -> tuple[bytes, AsyncGenerator[bytes]]:
            if (first := await anext(events, None)) is None:
                raise RouteError(502, f"{route.submission_id} answered with an empty stream.")
            return first, events

        if route.scorers is not None and dialect.questions:
            return await begun(self._chosen_events(route, dialect, body))
        return await self._blender.any_member(
            route, lambda upstream: begun(self._events(route, upstream, dialect, body)), body.get("seed")
        )

    async def _events(
        self, route: Route, upstream: Upstream, dialect: Dialect, body: Json
    ) -> AsyncGenerator[bytes]:
        path, addressed = _addressed(upstream, dialect, body)
        async with aclosing(self._connections.stream(upstream, path, addressed, self._timeout)) as stream:
            async for events in stream:
                yield dialects.renamed(events, "model", route.submission_id) if route.is_blend else events

    async def _chosen_events(self, route: Route, dialect: Dialect, body: Json) -> AsyncGenerator[bytes]:
        completion = await self._answer(route, dialect, body | {"stream": False})
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        for event in dialects.as_events(completion, with_usage=with_usage):
            yield event


def _addressed(upstream: Upstream, dialect: Dialect, body: Json) -> tuple[str, Json]:
    model = {"model": upstream.submission_id} if dialect.name_key == "model" else {}
    return dialect.path.format(upstream.submission_id), body | model
