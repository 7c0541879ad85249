"""How a blend answers: with one member drawn at random, or with the best of all its members' replies."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from greenroom.routing.connections import Connections, Json
from greenroom.routing.dialects import Dialect, Question
from greenroom.routing.errors import RouteError
from greenroom.routing.route import Route, Upstream
from greenroom.serving.candidates import flaws
from greenroom.serving.engine import NO_SEED

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A member that failed is asked last for this long, so that one which hangs does not delay every request.
_SHUNNED_SECONDS = 30


class Blender:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._shunned_until: dict[Upstream, float] = {}

    async def any_member(self, route: Route, ask: Callable[[Upstream], Awaitable[T]], seed: object) -> T:
        """The answer of the first member to give one, in random order. A request's seed fixes the order."""
        order = list(route.upstreams)
        random.Random(None if seed in (None, NO_SEED) else str(seed)).shuffle(order)
        failures = []
        for upstream in sorted(order, key=self._is_shunned):
            try:
                return await ask(upstream)
            except RouteError as error:
                if not route.is_blend or not error.is_outage:
                    raise
                failures.append(self._shun(upstream, error))
        raise _all_down(route, failures)

    async def best_member(
        self,
        route: Route,
        dialect: Dialect,
        body: Json,
        ask: Callable[[Upstream], Awaitable[Json]],
        seconds: float,
    ) -> Json:
        assert dialect.questions
        answers = await self._ask_all(route, ask)
        key, is_single = dialect.replies_key, not isinstance(answers[0][dialect.replies_key], list)
        replies = [[answer[key]] if is_single else answer[key] for answer in answers]
        picks = [
            await self._pick(route, question, list(map(dialect.text_of, offered)), seconds)
            for question, *offered in zip(dialect.questions(body), *replies, strict=False)
        ]
        if is_single or not picks:
            return answers[picks[0] if picks else 0]
        return answers[picks[0]] | {key: [replies[pick][question] for question, pick in enumerate(picks)]}

    async def _ask_all(self, route: Route, ask: Callable[[Upstream], Awaitable[Json]]) -> list[Json]:
        failures: list[RouteError] = []

        async def attempt(upstream: Upstream) -> Json | None:
            try:
                return await ask(upstream)
            except RouteError as error:
                failures.append(self._shun(upstream, error) if error.is_outage else error)
                return None

        shunned = list(filter(self._is_shunned, route.upstreams))
        for asked in ([upstream for upstream in route.upstreams if upstream not in shunned], shunned):
            if answers := list(filter(None, await asyncio.gather(*map(attempt, asked)))):
                return answers
        raise next((error for error in failures if not error.is_outage), _all_down(route, failures))

    async def _pick(self, route: Route, question: Question, texts: list[str], seconds: float) -> int:
        """As in a service, an empty reply, an echo or a repeat loses whatever its score."""
        found = await asyncio.to_thread(flaws, texts, question.conversation)
        contenders = [index for index, flaw in enumerate(found) if flaw == min(found)]
        if len({texts[index] for index in contenders}) == 1:
            return contenders[0]
        body = {"context": question.reward_input, "candidates": [texts[index] for index in contenders]}
        for scorer in sorted(route.scorers or (), key=self._is_shunned):
            try:
                answer = await self._connections.post(scorer, "/reward", body, seconds, "scores")
                scores: list[float] = answer["scores"]
                return contenders[scores.index(max(scores))]
            except RouteError as error:
                self._shun(scorer, error)
        logger.warning("%s: no member with its reward model is up, so a reply is drawn", route.submission_id)
        return random.choice(contenders)

    def _shun(self, upstream: Upstream, error: RouteError) -> RouteError:
        logger.warning("Skipping a member. %s", error)
        if error.status != 429:
            self._shunned_until[upstream] = time.monotonic() + _SHUNNED_SECONDS
        return error

    def _is_shunned(self, upstream: Upstream) -> bool:
        return self._shunned_until.get(upstream, 0) > time.monotonic()


def _all_down(route: Route, failures: Sequence[RouteError]) -> RouteError:
    message = " ".join([f"No member of {route.submission_id} answered.", *map(str, failures)])
    return RouteError(failures[-1].status, message, failures[-1].retry_after)
