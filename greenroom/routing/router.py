"""Asking any deployed submission, blend or `champion` by name. It keeps nothing that a replica would need."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Self, TypeVar

from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.routing import api_formats
from greenroom.routing.api_formats import ApiFormat, RewardQuery
from greenroom.routing.connections import Connections, Json
from greenroom.routing.route import Route, RouteError, Upstream, find_fallback, find_route
from greenroom.serving.engine import NO_SEED
from greenroom.serving.reward import flaws
from greenroom.storage.registry.champion_history import champion_id
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import USE_RESOLUTION_SECONDS, Registry, note_use

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SETTINGS_SECONDS = 2
_MOST_ROUTES = 3
# A member that failed is asked last for this long, so that one which hangs does not delay every request.
_COOLDOWN_SECONDS = 30
_CANARY_ATTEMPTS = 3
_GREETING = Conversation(chat_history=(Message(sender="User", message="Hello! How is your day?"),))


class Router:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._connections = Connections()
        self._blender = _Blender(self._connections)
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
        return await self.answer(name, api_formats.CHAT, conversation.model_dump(mode="json"))

    async def answer(self, name: str, api_format: ApiFormat, body: Json) -> Json:
        return await self._with_failover(name, lambda route: self._answer(route, api_format, body))

    async def stream(self, name: str, api_format: ApiFormat, body: Json) -> AsyncGenerator[bytes]:
        """Server-sent events. Until the first, a member that fails is skipped."""
        first, rest = await self._with_failover(name, lambda route: self._begin(route, api_format, body))
        async with aclosing(rest):
            yield first
            async for events in rest:
                yield events

    async def ready_route(self, name: str) -> Route:
        """The route by which a request would be answered now. It does not count as use."""

        async def check(route: Route) -> Route:
            await self._blender.any_member(route, self._connections.check_health, None)
            return route

        return await self._with_failover(name, check, partial(find_route, self.registry))

    async def _with_failover(
        self, name: str, ask: Callable[[Route], Awaitable[T]], look_up: Callable[[str], Route] | None = None
    ) -> T:
        """After an outage, the request goes to where the name leads by then, or else to its fallback."""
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
                fallback = await asyncio.to_thread(find_fallback, self.registry, name)
                route = fallback or route
            if route in failures or len(failures) == _MOST_ROUTES:
                raise next(iter(failures.values()))

    def _look_up(self, name: str) -> Route:
        route, now = find_route(self.registry, name), time.monotonic()
        if now >= self._timeout_expiry:
            self._timeout = last_seen(self.registry).settings.arena.request_timeout
            self._timeout_expiry = now + _SETTINGS_SECONDS
        if now >= self._next_note.get(route.submission_id, 0):
            self._next_note[route.submission_id] = now + USE_RESOLUTION_SECONDS
            self._noting.submit(note_use, self.registry, route.submission_id)
        return route

    async def _answer(self, route: Route, api_format: ApiFormat, body: Json) -> Json:
        def ask(upstream: Upstream) -> Awaitable[Json]:
            path, addressed = _request_for(upstream, api_format, body)
            return self._connections.post(upstream, path, addressed, self._timeout, api_format.replies_key)

        if route.scorers is not None and api_format.reward_queries:
            answer = await self._blender.best_member(route, api_format, body, ask, self._timeout)
        else:
            answer = await self._blender.any_member(route, ask, body.get("seed"))
        if route.is_blend and (key := api_format.name_key):
            return answer | {key: route.submission_id, "member": answer.get(key)}
        return answer

    async def _begin(
        self, route: Route, api_format: ApiFormat, body: Json
    ) -> tuple[bytes, AsyncGenerator[bytes]]:
        async def begun(events: AsyncGenerator[bytes]) -> tuple[bytes, AsyncGenerator[bytes]]:
            if (first := await anext(events, None)) is None:
                raise RouteError(502, f"{route.submission_id} answered with an empty stream.")
            return first, events

        if route.scorers is not None and api_format.reward_queries:
            return await begun(self._chosen_events(route, api_format, body))
        return await self._blender.any_member(
            route, lambda upstream: begun(self._events(route, upstream, api_format, body)), body.get("seed")
        )

    async def _events(
        self, route: Route, upstream: Upstream, api_format: ApiFormat, body: Json
    ) -> AsyncGenerator[bytes]:
        path, addressed = _request_for(upstream, api_format, body)
        async with aclosing(self._connections.stream(upstream, path, addressed, self._timeout)) as stream:
            async for events in stream:
                yield api_formats.with_model_name(events, route.submission_id) if route.is_blend else events

    async def _chosen_events(self, route: Route, api_format: ApiFormat, body: Json) -> AsyncGenerator[bytes]:
        completion = await self._answer(route, api_format, body | {"stream": False})
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        for event in api_formats.as_events(completion, with_usage=with_usage):
            yield event


async def why_champion_is_down(registry: Registry, pause_seconds: float = 2) -> str | None:
    """None if it answers a chat. One failure may be a restart or a full queue, so it takes three."""
    async with Router(registry) as router:
        for attempt in range(_CANARY_ATTEMPTS):
            await asyncio.sleep(attempt * pause_seconds)
            try:
                # By its id, or the previous champion would answer for it.
                await router.chat(str(champion_id(registry)), _GREETING)
                return None
            except RouteError as error:
                cause = str(error)
    return cause


def _request_for(upstream: Upstream, api_format: ApiFormat, body: Json) -> tuple[str, Json]:
    model = {"model": upstream.submission_id} if api_format.name_key == "model" else {}
    return api_format.path.format(upstream.submission_id), body | model


class _Blender:
    """How a blend answers: with one member drawn at random, or with the best of all its members' replies."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._cooldown_until: dict[Upstream, float] = {}

    async def any_member(self, route: Route, ask: Callable[[Upstream], Awaitable[T]], seed: object) -> T:
        """The answer of the first member to give one, in random order. A request's seed fixes the order."""
        order = list(route.upstreams)
        random.Random(None if seed in (None, NO_SEED) else str(seed)).shuffle(order)
        failures = []
        for upstream in sorted(order, key=self._is_in_cooldown):
            try:
                return await ask(upstream)
            except RouteError as error:
                if not route.is_blend or not error.is_outage:
                    raise
                failures.append(self._start_cooldown(upstream, error))
        raise _all_down(route, failures)

    async def best_member(
        self,
        route: Route,
        api_format: ApiFormat,
        body: Json,
        ask: Callable[[Upstream], Awaitable[Json]],
        seconds: float,
    ) -> Json:
        assert api_format.reward_queries
        answers = await self._ask_all(route, ask)
        key, is_single = api_format.replies_key, not isinstance(answers[0][api_format.replies_key], list)
        replies = [[answer[key]] if is_single else answer[key] for answer in answers]
        picks = [
            await self._pick(route, query, list(map(api_format.text_of, offered)), seconds)
            for query, *offered in zip(api_format.reward_queries(body), *replies, strict=False)
        ]
        if is_single or not picks:
            return answers[picks[0] if picks else 0]
        return answers[picks[0]] | {key: [replies[pick][index] for index, pick in enumerate(picks)]}

    async def _ask_all(self, route: Route, ask: Callable[[Upstream], Awaitable[Json]]) -> list[Json]:
        failures: list[RouteError] = []

        async def attempt(upstream: Upstream) -> Json | None:
            try:
                return await ask(upstream)
            except RouteError as error:
                failures.append(self._start_cooldown(upstream, error) if error.is_outage else error)
                return None

        cooling = list(filter(self._is_in_cooldown, route.upstreams))
        for asked in ([upstream for upstream in route.upstreams if upstream not in cooling], cooling):
            if answers := list(filter(None, await asyncio.gather(*map(attempt, asked)))):
                return answers
        raise next((error for error in failures if not error.is_outage), _all_down(route, failures))

    async def _pick(self, route: Route, query: RewardQuery, texts: list[str], seconds: float) -> int:
        """As in a service, an empty reply, an echo or a repeat loses whatever its score."""
        found = await asyncio.to_thread(flaws, texts, query.conversation)
        contenders = [index for index, flaw in enumerate(found) if flaw == min(found)]
        if len({texts[index] for index in contenders}) == 1:
            return contenders[0]
        body = {"context": query.reward_input, "candidates": [texts[index] for index in contenders]}
        for scorer in sorted(route.scorers or (), key=self._is_in_cooldown):
            try:
                answer = await self._connections.post(scorer, "/reward", body, seconds, "scores")
                scores: list[float] = answer["scores"]
                return contenders[scores.index(max(scores))]
            except RouteError as error:
                self._start_cooldown(scorer, error)
        logger.warning("%s: no member with its reward model is up, so a reply is drawn", route.submission_id)
        return random.choice(contenders)

    def _start_cooldown(self, upstream: Upstream, error: RouteError) -> RouteError:
        logger.warning("Skipping a member. %s", error)
        if error.status != 429:
            self._cooldown_until[upstream] = time.monotonic() + _COOLDOWN_SECONDS
        return error

    def _is_in_cooldown(self, upstream: Upstream) -> bool:
        return self._cooldown_until.get(upstream, 0) > time.monotonic()


def _all_down(route: Route, failures: Sequence[RouteError]) -> RouteError:
    message = " ".join([f"No member of {route.submission_id} answered.", *map(str, failures)])
    return RouteError(failures[-1].status, message, failures[-1].retry_after)
