"""What a gateway does with its traffic once it has answered: metrics, the texts to keep, and a rollout's evidence.

A rollout's sample of replies is judged here, from memory, so it is never stored. No request waits for any of this.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from greenroom.errors import GreenroomError, describe
from greenroom.evaluation import live
from greenroom.evaluation.faults import Reply
from greenroom.evaluation.judging.judges import Judges
from greenroom.pipeline.lifecycle.rollout import abort_for, note_judge_error, review, uses_fluency_model
from greenroom.routing.router import CLIENT_LEFT, Exchange, why_silent
from greenroom.serving.metrics import LATENCY_BUCKETS
from greenroom.storage.registry.feedback import keep_texts
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.storage.registry.rollouts import (
    Observation,
    Rollout,
    add_observations,
    latest_rollout,
    live_rollout,
)
from greenroom.system.waiting import Deadline
from greenroom.web.context import has_prefect

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_ROUNDS = 1.0
_LONGEST_REST = 15
_MOST_WAITING = 20_000
# Of each side.
_MOST_SAMPLED, _DETECTED_AT_ONCE, _JUDGED_AT_ONCE = 1000, 100, 32
_SECONDS_BETWEEN_PROBES = 3.0
_PROBE_SECONDS = 35
# One failed probe may be a dropped connection.
_SILENT_SECONDS = 10.0
_JUDGE_SECONDS = 900
_SECONDS_AFTER_A_JUDGE_FAILED = 30


class Monitor:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.metrics = GatewayMetrics()
        self._exchanges: deque[Exchange] = deque(maxlen=_MOST_WAITING)
        self._to_detect, self._to_judge = _Sample(), _Sample()
        self._recent: dict[bool, live.RecentReplies] = defaultdict(live.RecentReplies)
        self._deadline = Deadline(0)
        self._stopped = threading.Event()
        # As `_decide` last saw it, which spares an idle gateway's other threads their queries.
        self._has_rollout = False

    def note(self, exchange: Exchange) -> None:
        self.metrics.count(exchange)
        self._exchanges.append(exchange)

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._repeat, args=(work,), daemon=True)
            for work in (self._store, self._decide, self._judge, self._probe)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            self._deadline.extend(-self._deadline.seconds_left)
            # A probe or a judge at a URL may be waiting for an answer, and has nothing to finish.
            end = Deadline(2)
            for thread in threads:
                thread.join(max(0, end.seconds_left))
            self._store()

    def _repeat(self, work: Callable[[], None]) -> None:
        """Nothing may end it. A fault that lasts is told once."""
        complaint = None
        while not self._stopped.wait(_SECONDS_BETWEEN_ROUNDS):
            try:
                work()
                complaint = None
            except Exception as error:
                if complaint != (complaint := describe(error)):
                    is_unforeseen = not isinstance(error, GreenroomError)
                    logger.warning("Could not follow the traffic: %s", complaint, exc_info=is_unforeseen)

    @contextmanager
    def _then_resting(self) -> Iterator[None]:
        """For as long as the work took, which leaves the machine to the chats."""
        began = time.monotonic()
        yield
        self._stopped.wait(min(time.monotonic() - began, _LONGEST_REST))

    def _store(self) -> None:
        if not self._exchanges:
            return
        days = last_seen(self._registry).settings.arena.keep_texts_days
        exchanges = [self._exchanges.popleft() for _ in range(len(self._exchanges))]
        observations = []
        for exchange in exchanges:
            if exchange.rollout:
                observations += _observations(exchange, _outcome(exchange))
            if exchange.rollout and exchange.texts:
                self._to_detect.offer(exchange)
                self._to_judge.offer(exchange)
        add_observations(self._registry, observations)
        for exchange in exchanges if days else ():
            if exchange.reply and exchange.is_one_whole_turn:
                keep_texts(self._registry, exchange.reply, exchange.conversation, exchange.texts[0], days)

    def _decide(self) -> None:
        latest = latest_rollout(self._registry)
        self._has_rollout = bool(latest and latest.is_live)
        if self._has_rollout:
            with self._then_resting():
                self._read(exchanges := self._to_detect.take(_DETECTED_AT_ONCE), live.detected)
                for side in (True, False):
                    own = [each for each in exchanges if each.is_challengers == side]
                    self._read(own, self._recent[side].sameness)
                review(self._for_changes())
            latest = latest_rollout(self._registry)
        else:
            self._to_detect.clear()
            self._to_judge.clear()
            self._recent.clear()
        if has_prefect() and latest and latest.announced != latest.milestone:
            from greenroom.flows.rollout import announce_rollout

            announce_rollout(self._registry)

    def _for_changes(self) -> Registry:
        if not has_prefect():
            return self._registry
        from greenroom.flows.runtime.events import open_registry

        return open_registry()

    def _judge(self) -> None:
        """The judges load at the first reply, and stay for the rollout."""
        if not (self._has_rollout and (rollout := live_rollout(self._registry))):
            return
        self._deadline = deadline = Deadline(_JUDGE_SECONDS)
        challenger = self._registry.get(rollout.challenger)
        with closing(Judges(challenger.policy, deadline)) as judges:
            for latest in self._while_live(rollout, _SECONDS_BETWEEN_ROUNDS):
                if not (exchanges := self._to_judge.take(_JUDGED_AT_ONCE)):
                    continue
                deadline.extend(_JUDGE_SECONDS - deadline.seconds_left)
                try:
                    with self._then_resting():
                        self._read(exchanges, lambda replies: live.judged(replies, judges))
                        if uses_fluency_model(challenger):
                            self._read(exchanges, lambda replies: live.read_for_fluency(replies, judges))
                except GreenroomError as error:
                    if not self._stopped.is_set():
                        note_judge_error(self._registry, latest, str(error))
                    self._stopped.wait(_SECONDS_AFTER_A_JUDGE_FAILED)
                    return
                if latest.judge_error:
                    note_judge_error(self._registry, latest, None)

    def _probe(self) -> None:
        """A challenger without traffic, or one whose requests all hang, gives no other sign of being dead."""
        if not (self._has_rollout and (rollout := live_rollout(self._registry))):
            return
        answered = time.monotonic()
        for latest in self._while_live(rollout, _SECONDS_BETWEEN_PROBES):
            if not (why := asyncio.run(why_silent(self._registry, rollout.challenger, _PROBE_SECONDS))):
                answered = time.monotonic()
            elif time.monotonic() - answered > _SILENT_SECONDS:
                abort_for(self._registry, latest, f"The challenger is down. {why}")

    def _while_live(self, rollout: Rollout, seconds: float) -> Iterator[Rollout]:
        while not self._stopped.wait(seconds) and (latest := live_rollout(self._registry)):
            if latest.id != rollout.id:
                return
            yield latest

    def _read(self, exchanges: list[Exchange], read: Callable[[Sequence[Reply]], list[live.Values]]) -> None:
        found = read([Reply(each.conversation, each.texts[0]) for each in exchanges])
        add_observations(
            self._registry, [o for pair in zip(exchanges, found, strict=True) for o in _observations(*pair)]
        )


def _outcome(exchange: Exchange) -> live.Values:
    """A client that gives up has waited too, and to leave it out would hide the slowest replies."""
    latency = {"latency": live.latency_value(exchange.seconds)}
    if exchange.status == CLIENT_LEFT:
        return latency
    return latency | {"errors": 0} if exchange.status == 200 else {"errors": 1}


def _observations(exchange: Exchange, values: live.Values) -> list[Observation]:
    assert exchange.rollout
    head = exchange.rollout.step_id, exchange.user_hash, exchange.is_challengers
    return [Observation(*head, measure, value) for measure, value in values.items()]


class _Sample:
    """Replies that wait to be read: the latest of each user, and as many of one side as of the other."""

    def __init__(self) -> None:
        self._sides: dict[bool, dict[str, Exchange]] = {True: {}, False: {}}
        self._lock = threading.Lock()

    def offer(self, exchange: Exchange) -> None:
        with self._lock:
            side = self._sides[exchange.is_challengers]
            side[exchange.user_hash] = exchange
            if len(side) > _MOST_SAMPLED:
                del side[next(iter(side))]

    def take(self, count: int) -> list[Exchange]:
        """The newest users first, so that a backlog delays no news."""
        with self._lock:
            return [
                side.pop(user) for side in self._sides.values() for user in [*islice(reversed(side), count)]
            ]

    def clear(self) -> None:
        with self._lock:
            for side in self._sides.values():
                side.clear()


class GatewayMetrics:
    """Each gateway counts its own traffic."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "greenroom_gateway_requests",
            "Requests passed to a submission. One that another answered in its place counts for both.",
            ["submission", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "greenroom_gateway_reply_seconds",
            "Until the end of an answer that succeeded.",
            ["submission"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._share = Gauge(
            "greenroom_rollout_share",
            "Of the champion's users, during a rollout.",
            ["submission"],
            registry=registry,
        )

    def count(self, exchange: Exchange) -> None:
        self._requests.labels(exchange.submission_id, exchange.status).inc()
        if exchange.status == 200:
            self._seconds.labels(exchange.submission_id).observe(exchange.seconds)

    def as_text(self, rollout: Rollout | None) -> bytes:
        self._share.clear()
        if rollout:
            self._share.labels(rollout.challenger).set(rollout.share / 100)
            self._share.labels(rollout.champion).set(1 - rollout.share / 100)
        return generate_latest(self._registry)
