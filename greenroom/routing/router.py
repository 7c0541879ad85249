"""Asking any deployed submission, blend or `champion` by name. It keeps nothing that a replica would need."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self, TypeVar

from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.routing import api_formats
from greenroom.routing.api_formats import ApiFormat, RewardQuery
from greenroom.routing.connections import Connections, Json
from greenroom.routing.route import Route, RouteError, Upstream, find_fallback, find_route, is_champion
from greenroom.serving.engine import NO_SEED
from greenroom.serving.reward import flaws
from greenroom.storage.registry.champion_history import champion_id
from greenroom.storage.registry.feedback import Reply, ReplyIds
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import USE_RESOLUTION_SECONDS, Registry, note_use
from greenroom.storage.registry.rollouts import Rollout, live_rollout

logger = logging.getLogger(__name__)

T = TypeVar("T")

CLIENT_LEFT = 499

_SETTINGS_SECONDS = 2
_MOST_ROUTES = 3
# A member that failed is asked last for this long, so that one which hangs does not delay every request.
_COOLDOWN_SECONDS = 30
_CANARY_ATTEMPTS = 3
_GREETING = Conversation(chat_history=(Message(sender="User", message="Hello! How is your day?"),))
# Enough to pass through the engine and the reward model. A whole reply costs a CPU seconds, every 5 minutes.
_BRIEFLY = {"generation_params": {"best_of": 2, "max_output_tokens": 3}}


@dataclass
class Exchange:
    """A user's request to one submission, and how it went."""

    submission_id: str
    user_hash: str
    api_format: ApiFormat
    body: Json
    # The one for which this is evidence. An answer in another's place is none.
    rollout: Rollout | None
    status: int = CLIENT_LEFT
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0
    reply: Reply | None = None
    # Empty unless the answer was whole.
    texts: list[str] = field(default_factory=list)

    @property
    def is_challengers(self) -> bool:
        return bool(self.rollout and self.rollout.challenger == self.submission_id)

    @property
    def labels(self) -> Json:
        assert self.reply
        return {"id": self.reply.id, self.api_format.name_key: self.submission_id}

    @property
    def conversation(self) -> Conversation:
        return self._query.conversation

    @property
    def is_one_whole_turn(self) -> bool:
        """Not several choices, nor the rest of a reply that the request began."""
        is_one = self.api_format.is_chat and len(self.texts) == 1
        return is_one and self._query.reward_input == self.conversation.transcript

    @cached_property
    def _query(self) -> RewardQuery:
        queries = self.api_format.reward_queries
        return queries(self.body)[0] if queries else RewardQuery(Conversation(), "")


class Router:
    def __init__(self, registry: Registry, listener: Callable[[Exchange], None] = lambda _: None) -> None:
        """`listener` hears of each exchange with a user once it has ended, and must not block."""
        self.registry = registry
        self._listener = listener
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

    @cached_property
    def reply_ids(self) -> ReplyIds:
        return ReplyIds(self.registry)

    async def chat(self, name: str, conversation: Conversation) -> Json:
        """For battles and measures, which are no live traffic: no rollout divides them, and nothing is noted."""
        return await self.ask(name, api_formats.CHAT, conversation.model_dump(mode="json"))

    async def ask(self, name: str, api_format: ApiFormat, body: Json) -> Json:
        return await self._with_failover(name, lambda route: self._answer(route, api_format, body))

    async def answer(self, name: str, api_format: ApiFormat, body: Json) -> Json:
        """To a user. The answer has an id, for feedback."""
        answer, exchange = await self._serve(name, api_format, body, self._answer)
        exchange.texts = api_format.texts_in(answer)
        exchange.status = 200
        self._end(exchange)
        return answer | exchange.labels

    async def stream(self, name: str, api_format: ApiFormat, body: Json) -> AsyncGenerator[bytes]:
        """Server-sent events, to a user. Until the first, a service that fails is skipped."""
        (first, rest), exchange = await self._serve(name, api_format, body, self._begin)
        events: bytes | None = first
        chunks: list[Json] = []
        try:
            async with aclosing(rest):
                while events:
                    labelled, more = api_formats.with_fields(events, exchange.labels)
                    chunks += more
                    # Now, since a client may hang up as soon as it has read the end.
                    if any("error" in chunk for chunk in more):
                        exchange.status = 502
                    elif events.endswith(api_formats.DONE) and exchange.status == CLIENT_LEFT:
                        exchange.status, exchange.texts = 200, api_formats.streamed_texts(chunks)
                    yield labelled
                    events = await anext(rest, None)
            if exchange.status == CLIENT_LEFT:
                exchange.status = 502
        except RouteError as error:
            exchange.status = error.status
            raise
        finally:
            self._end(exchange)

    async def ready_route(self, name: str) -> Route:
        """The route by which a request would be answered now. It does not count as use."""

        async def check(route: Route) -> Route:
            await self._blender.any_member(route, self._connections.check_health, None)
            return route

        return await self._with_failover(name, check, partial(find_route, self.registry))

    async def _serve(
        self,
        name: str,
        api_format: ApiFormat,
        body: Json,
        ask: Callable[[Route, ApiFormat, Json], Awaitable[T]],
    ) -> tuple[T, Exchange]:
        """The exchange that has begun well is the caller's to end."""
        user = self.reply_ids.user_hash(api_formats.user_in(api_format, body))
        first, rollout = await asyncio.to_thread(self._look_up_for, name, user)

        async def attempt(route: Route) -> tuple[T, Exchange]:
            is_evidence = rollout and rollout.side_of(user) == route.submission_id
            exchange = Exchange(route.submission_id, user, api_format, body, rollout if is_evidence else None)
            try:
                result = await ask(route, api_format, body)
            except BaseException as error:
                exchange.status = error.status if isinstance(error, RouteError) else CLIENT_LEFT
                self._end(exchange)
                raise
            exchange.reply = self.reply_ids.issue(route.submission_id, user, via_champion=is_champion(name))
            return result, exchange

        if not (rollout and first.submission_id == rollout.challenger):
            return await self._with_failover(name, attempt, first=first)
        # Whatever the cause: the champion may take a request that the challenger finds too long.
        with suppress(RouteError):
            return await attempt(first)
        return await self._with_failover(name, attempt)

    def _end(self, exchange: Exchange) -> None:
        exchange.seconds = time.monotonic() - exchange.began
        self._listener(exchange)

    def _look_up_for(self, name: str, user_hash: str) -> tuple[Route, Rollout | None]:
        rollout = live_rollout(self.registry) if is_champion(name) else None
        if rollout and rollout.side_of(user_hash) == rollout.challenger:
            with suppress(RouteError):
                return self._look_up(rollout.challenger), rollout
        return self._look_up(name), rollout

    async def _with_failover(
        self,
        name: str,
        ask: Callable[[Route], Awaitable[T]],
        look_up: Callable[[str], Route] | None = None,
        first: Route | None = None,
    ) -> T:
        """After an outage, the request goes to where the name leads by then, or else to its fallback."""
        look_up = look_up or self._look_up
        route = first or await asyncio.to_thread(look_up, name)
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
        if route.is_blend and (key := api_format.name_key) in answer:
            return answer | {key: route.submission_id, "member": answer[key]}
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
            route, lambda upstream: begun(self._events(upstream, api_format, body)), body.get("seed")
        )

    def _events(self, upstream: Upstream, api_format: ApiFormat, body: Json) -> AsyncGenerator[bytes]:
        return self._connections.stream(upstream, *_request_for(upstream, api_format, body), self._timeout)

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
                greeting = _GREETING.model_dump(mode="json") | _BRIEFLY
                await router.ask(str(champion_id(registry)), api_formats.CHAT, greeting)
                return None
            except RouteError as error:
                cause = str(error)
    return cause


async def why_silent(registry: Registry, submission_id: str, seconds: float) -> str | None:
    """None if it writes a token in that time, or says that its queue is full."""
    try:
        async with Router(registry) as router, asyncio.timeout(seconds):
            await router.ask(submission_id, api_formats.COMPLETIONS, {"prompt": "Hello", "max_tokens": 1})
    except TimeoutError:
        return f"{submission_id} wrote no token within {seconds:g} s."
    except RouteError as error:
        return None if error.status == 429 else str(error)
    return None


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
