"""Keeping up the services that others depend on: the last two champions, live blends' members, and the pinned.

All that it knows is in the registry, so any number can work at once, and a new one goes on where another was killed.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from greenroom.errors import GreenroomError, describe
from greenroom.pipeline.lifecycle import health, runs
from greenroom.pipeline.lifecycle.capacity import ensure_active
from greenroom.pipeline.lifecycle.protection import needed_live
from greenroom.pipeline.lifecycle.transitions import note_lost_service
from greenroom.settings import Settings
from greenroom.storage.records.record import Record
from greenroom.storage.registry.champion_history import champion_id, read_champions
from greenroom.storage.registry.registry import Registry
from greenroom.system.processes import Process
from greenroom.system.users import AUTOMATIC
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_ROUNDS = 1
# A round takes 5 ms for each service. While all is well, most give way to a look at the local processes.
_IDLE_ROUNDS = 5
# The record may change a moment after the process.
_ROUNDS_AFTER_A_CHANGE = 3
# The cluster restarts containers itself, and each look is a request to its API server.
_SECONDS_BETWEEN_LOOKS_AT_A_CLUSTER = 10


@dataclass(frozen=True)
class Outage:
    record: Record
    is_champion: bool
    cause: str
    # Which try in a row to start it again follows. 0: the cluster is trying.
    attempt: int


class Supervisor:
    def __init__(
        self, registry: Registry, alarm: Callable[[Outage], None], *, cluster_only: bool = False
    ) -> None:
        """With `cluster_only`, local services are left to the machine that has them."""
        self._registry, self._alarm, self._cluster_only = registry, alarm, cluster_only
        self._looks: dict[str, threading.Thread] = {}
        self._starts: dict[str, threading.Thread] = {}
        self._silent: set[str] = set()
        self._complaints: dict[str, str] = {}
        self._has_searched = self._has_lost = False

    def restore(self) -> list[str]:
        """One round, to its end. Returns the ids of those that serve again."""
        restored = []
        for name in [record.submission_id for record in self._wanted()]:
            with self._going_on(name):
                self._look_at(self._registry.get(name))
                if (outage := self._due(self._registry.get(name))) and self._start(outage):
                    restored.append(name)
        return restored

    @contextmanager
    def running(self) -> Iterator[None]:
        def supervise() -> None:
            processes, idle_rounds = None, 0
            while True:
                with self._going_on("the services"):
                    self._looks, self._starts = _unfinished(self._looks), _unfinished(self._starts)
                    if processes != (processes := local.list_resources()) or self._is_mending():
                        idle_rounds = -_ROUNDS_AFTER_A_CHANGE
                    if idle_rounds < 0 or idle_rounds % _IDLE_ROUNDS == 0:
                        self._round()
                idle_rounds += 1
                if stopped.wait(_SECONDS_BETWEEN_ROUNDS):
                    return

        local, stopped = open_target(Settings()), threading.Event()
        (thread := threading.Thread(target=supervise, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
            self._abandon_starts()

    def _is_mending(self) -> bool:
        return bool(self._looks or self._starts or self._has_lost)

    def _round(self) -> None:
        """Looks and starts can take long, so each has a thread."""
        champion, wanted = champion_id(self._registry), self._wanted()
        self._has_lost = any(map(health.is_lost, wanted))
        for record in wanted:
            name = record.submission_id
            if name in self._looks or name in self._starts:
                continue
            if record.status == "deployed":
                self._looks[name] = self._in_background(name, partial(self._watch, record))
            # Models that load at once slow each other, so all but the champion wait their turn.
            elif (name == champion or not self._starts) and (outage := self._due(record)):
                self._starts[name] = self._in_background(name, partial(self._start, outage))

    def _wanted(self) -> list[Record]:
        """The champion comes first."""
        registry = self._registry
        if not self._has_searched:
            for record in filter(health.is_lost, registry.pinned("inactive")):
                health.note_lost(registry, record.submission_id)
            self._has_searched = True
        line = [promotion.submission_id for promotion in read_champions(registry)[:2]]
        pinned = [record.submission_id for record in registry.pinned("deployed")]
        names = dict.fromkeys([*line, *needed_live(registry), *pinned])
        records = [registry.get(name) for name in names]
        for record in [registry.get(name) for name in health.noted_lost(registry) if name not in names]:
            if record.pinned and (health.is_lost(record) or record.status == "deployed"):
                records.append(record)
            else:
                health.forget_lost(registry, record.submission_id)
        return [record for record in records if health.restarts_itself(record) or not self._cluster_only]

    def _watch(self, record: Record) -> None:
        self._look_at(record)
        if health.restarts_itself(record):
            time.sleep(_SECONDS_BETWEEN_LOOKS_AT_A_CLUSTER)

    def _look_at(self, record: Record) -> None:
        name = record.submission_id
        if record.status != "deployed" or record.blend or not (why := health.why_down(record)):
            self._silent.discard(name)
        elif why == health.GONE or not health.restarts_itself(record):
            note_lost_service(self._registry, name, why, seen=record)
        elif name not in self._silent:
            self._silent.add(name)
            self._report(self._outage(record, f"{name} is down: none of its pods is ready.", 0))

    def _due(self, record: Record) -> Outage | None:
        if not self._needs_a_service(record) or runs.is_under_way(record, "activate"):
            return None
        if not (attempt := health.take_turn(self._registry, record)):
            return None
        cause = f"{record.submission_id} is down: {record.history[-1].why}."
        cause = f"{cause} {record.error}" if attempt > 1 and record.error else cause
        return self._outage(record, cause, attempt)

    def _needs_a_service(self, record: Record) -> bool:
        """What a person has deactivated stays so."""
        if health.is_lost(record):
            return True
        # A rollback makes an earlier champion the previous one, which may have made room since.
        has_made_room = record.status == "inactive" and record.history[-1].by == AUTOMATIC
        line = [promotion.submission_id for promotion in read_champions(self._registry)[:2]]
        return has_made_room and record.verdict != "reject" and record.submission_id in line

    def _start(self, outage: Outage) -> bool:
        name = outage.record.submission_id
        if health.is_lost(outage.record):
            self._report(outage)
        try:
            record = ensure_active(self._registry, name, by=AUTOMATIC, why="it must stay live")
        except Exception as error:
            health.note_failed_start(self._registry, name)
            logger.warning(
                "%s could not be started again (try %d): %s", name, outage.attempt, describe(error)
            )
            return False
        return record.status == "deployed"

    def _outage(self, record: Record, cause: str, attempt: int) -> Outage:
        return Outage(record, record.submission_id == champion_id(self._registry), cause, attempt)

    def _report(self, outage: Outage) -> None:
        logger.warning("%s", outage.cause)
        with self._going_on("the events"):
            self._alarm(outage)

    def _abandon_starts(self) -> None:
        """Or a service would go on loading, with no one to put it on its record."""
        for name in _unfinished(self._starts):
            with self._going_on(name):
                run = self._registry.get(name).runs.get("activate")
                if run and run.process and run.process.pid == Process.of().pid and run.process.is_here:
                    runs.abort(self._registry, name, "activate", "Greenroom was stopped.")
                    runs.end(self._registry, name, "activate")

    def _in_background(self, name: str, work: Callable[[], object]) -> threading.Thread:
        (thread := threading.Thread(target=self._going_on(name)(work), daemon=True)).start()
        return thread

    @contextmanager
    def _going_on(self, subject: str) -> Iterator[None]:
        """Nothing may end the supervision. A fault that lasts is told once."""
        try:
            yield
        except Exception as error:
            if self._complaints.get(subject) != (cause := describe(error)):
                is_unforeseen = not isinstance(error, GreenroomError)
                logger.warning("Could not look after %s: %s", subject, cause, exc_info=is_unforeseen)
            self._complaints[subject] = cause
        else:
            self._complaints.pop(subject, None)


def _unfinished(threads: dict[str, threading.Thread]) -> dict[str, threading.Thread]:
    return {name: thread for name, thread in threads.items() if thread.is_alive()}
