"""Steady traffic to `champion` through seeded kills, promotions and rollbacks, and what must be true of it."""

import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import psutil

from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.upkeep import verify
from greenroom.storage.registry.champion_history import read_champions
from greenroom.system.users import AUTOMATIC
from tests.support.gateway import HELLO
from tests.support.platform import eventually

VICTIMS = (
    *("champion", "champion", "frozen champion", "previous champion", "pinned"),
    *("worker", "worker", "Prefect's server", "up", "machine"),
)
_CLIENTS, _SECONDS_BETWEEN_REQUESTS = 2, 0.25

# What `reap` and `rank` do, once a month for a year.
_A_YEAR = """
import datetime, time
class Later(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.fromtimestamp(time.time(), tz)
real, ahead = time.time, 0
time.time = lambda: real() + ahead
from greenroom.arena.rules import retire
from greenroom.pipeline.lifecycle.capacity import keep_within_limits
from greenroom.pipeline.lifecycle.reaper import reap
from greenroom.storage.records import record
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.storage.artifacts import upkeep
record.datetime = upkeep.datetime = Later
registry = Registry.open()
settings = last_seen(registry).settings
for month in range(1, 13):
    ahead = month * 31 * 86400
    reap(registry, settings)
    keep_within_limits(registry, settings.target.max_live_services)
    retire(registry, settings.arena)
"""


@dataclass(frozen=True)
class Request:
    sent: float
    ended: float
    # None if it failed.
    answered_by: str | None
    error: str


@dataclass
class Kill:
    victim: str
    change: str
    # Those that were the champion or the previous one, before or after the change.
    champions: set[str]
    began: float = field(default_factory=time.monotonic)
    at: float = 0
    # From when the gateway and one of the two champions were up, and from when all was back.
    servable: float = 0
    recovered: float = 0


def plan(seed, victims=VICTIMS):
    """Each kill with the change that follows it, and whether that waits until all is back."""
    chance = random.Random(seed)
    changes = ["promote", "rollback"] * len(victims)
    return [
        (victim, change, chance.random() < 0.5, chance.random())
        for victim, change in zip(chance.sample(victims, len(victims)), changes, strict=False)
    ]


def soak(up, steps, seconds=0):
    """`up` has two champions, and another that has shipped. Returns the requests and the kills."""
    registry, kills, began = up.registry(), [], time.monotonic()
    with _traffic(up) as requests:
        eventually(lambda: requests, awaited="the first answer")
        for number, (victim, change, waits, choice) in enumerate(steps, 1):
            kills.append(kill := Kill(victim, change, set(_champions(registry))))
            _kill(up, registry, kill)
            if waits:
                _await_recovery(up, registry, kill)
            _change(up, registry, change, choice)
            kill.champions.update(_champions(registry))
            _await_recovery(up, registry, kill)
            time.sleep(max(0, began + seconds * number / len(steps) - time.monotonic()))
    assert up.on_schedule("canary") is None
    _check(requests, kills)
    return requests, kills


def check_artifacts_after_a_year(up):
    """Returns how many of those that shipped are in each status by then."""
    shipped = [
        record
        for record in up.registry().records()
        if record.has_shipped and (record.status != "torndown" or record.history[-1].by == AUTOMATIC)
    ]
    year = up.start(command=[sys.executable, "-c", _A_YEAR])
    _, stderr = year.communicate(timeout=300)
    assert year.returncode == 0, stderr
    for record in shipped:
        verify(open_store(record.settings), record.artifact)
    statuses = Counter(up.registry().get(record.submission_id).status for record in shipped)
    assert statuses.keys() <= {"deployed", "inactive"} and statuses["deployed"] >= 2, statuses
    return statuses


@contextmanager
def _traffic(up):
    def ask_steadily():
        with httpx.Client(trust_env=False, timeout=120) as client:
            while not stopped.wait(_SECONDS_BETWEEN_REQUESTS):
                sent, name = time.monotonic(), None
                try:
                    answer = client.post(f"{up.addresses['gateway_url']}/models/champion/chat", json=HELLO)
                    name, error = (
                        (answer.json()["model_name"], "") if answer.is_success else (None, answer.text)
                    )
                except httpx.HTTPError as cause:
                    error = repr(cause)
                requests.append(Request(sent, time.monotonic(), name, error))

    requests, stopped = [], threading.Event()
    clients = [threading.Thread(target=ask_steadily) for _ in range(_CLIENTS)]
    for client in clients:
        client.start()
    try:
        yield requests
    finally:
        stopped.set()
        for client in clients:
            client.join()


def _champions(registry):
    return [promotion.submission_id for promotion in read_champions(registry)[:2]]


def _pinned(registry):
    return [record.submission_id for record in registry.records() if record.pinned]


def _kill(up, registry, kill):
    champion, previous = _champions(registry)
    clue = {
        "champion": f"/{champion}/service.json",
        "frozen champion": f"/{champion}/service.json",
        "previous champion": f"/{previous}/service.json",
        "pinned": f"/{next(iter(_pinned(registry)), None)}/service.json",
        "worker": "hosting.worker",
        "Prefect's server": "hosting.server",
        "up": "greenroom up",
        "machine": "",
    }[kill.victim]
    victims = up.processes(clue)
    assert victims, kill
    kill.began = time.monotonic()
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP if kill.victim == "frozen champion" else signal.SIGKILL)
    kill.at = kill.servable = time.monotonic()
    if kill.victim in ("up", "machine"):
        up.up.wait()
        watcher = threading.Thread(target=_note_servable, args=(up, registry, kill), daemon=True)
        watcher.start()
        up.come_up()
        watcher.join(300)


def _note_servable(up, registry, kill):
    """Not by way of the gateway's routes, which are what is tested."""
    while not (
        _is_healthy(up.addresses["gateway_url"])
        and any(_serves(registry, name) for name in _champions(registry))
    ):
        time.sleep(0.1)
    kill.servable = time.monotonic()


def _change(up, registry, change, choice):
    if change == "rollback":
        up.run("rollback")
        return
    champions = _champions(registry)
    others = [
        record.submission_id
        for record in registry.records("deployed", "inactive")
        if record.verdict == "ship" and record.artifact and record.submission_id not in champions
    ]
    up.run("promote", others[int(choice * len(others))], "--force")


def _await_recovery(up, registry, kill):
    def is_back():
        services = all(_serves(registry, name) for name in (*_champions(registry), *_pinned(registry)))
        return services and _is_healthy(up.addresses["api_url"]) and up.processes("hosting.worker")

    eventually(is_back, 300, f"all to be back after {kill}")
    kill.recovered = kill.recovered or time.monotonic()


def _serves(registry, name):
    record = registry.get(name)
    return record.status == "deployed" and _is_healthy(record.service_url)


def _is_healthy(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False, timeout=2).is_success
    return False


def _check(requests, kills):
    def is_excused(request):
        return any(request.sent <= kill.servable and request.ended >= kill.began for kill in kills)

    assert [request for request in requests if not request.answered_by and not is_excused(request)] == []
    for request in requests:
        around = [kill for kill in kills if kill.began <= request.ended][-2:] or kills[:1]
        assert request.answered_by in {None}.union(*(kill.champions for kill in around)), request
