"""On the local target, with processes that are really killed and stopped."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from greenroom.arena.blends import make_blend
from greenroom.errors import GreenroomError
from greenroom.pipeline.lifecycle import health, runs, supervisor
from greenroom.pipeline.lifecycle.capacity import ensure_active, keep_within_limits
from greenroom.pipeline.lifecycle.champion import promote, rollback
from greenroom.pipeline.lifecycle.reaper import reap
from greenroom.pipeline.lifecycle.service import start_service
from greenroom.pipeline.lifecycle.supervisor import Supervisor
from greenroom.pipeline.lifecycle.transitions import deactivate, note_lost_service, set_pinned
from greenroom.settings import Settings
from greenroom.storage.records.record import Findings, Run, now
from greenroom.storage.registry.platform import set_paused
from greenroom.targets import local
from greenroom.targets.children import read_started
from greenroom.targets.factory import open_target
from tests.support.platform import eventually
from tests.support.records import dead_process, deployed, stored_artifact
from tests.support.requirements import ROOT

WHO = {"by": "a test", "why": "to see"}
FINDINGS = Findings(
    commit=None,
    architecture="A",
    parameters=1,
    source_bytes=1,
    generation={},
    formatter=None,
    reward_model="r",
)


class Services:
    def __init__(self, registry, home):
        self.registry, self.home, self.outages = registry, home, []
        self.supervisor = Supervisor(registry, self.outages.append)

    def start(self, **fields):
        settings = Settings(target={"engine": "embedded"})
        record = deployed(
            self.registry, artifact=stored_artifact(), findings=FINDINGS, settings=settings, **fields
        )
        return start_service(self.registry, record).submission_id

    def champion(self):
        return promote(self.registry, self.start(), **WHO).submission_id

    def process(self, name):
        return read_started(self.home / "run" / name / "service.process").process

    def kill(self, name):
        os.kill(self.process(name).pid, signal.SIGKILL)
        self.process(name).wait(10)

    def is_serving(self, name):
        record = self.registry.get(name)
        return record.status == "deployed" and open_target(record.settings).is_answering(
            name, record.service_url
        )


@pytest.fixture
def services(registry, home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setitem(local._MODULES, "service", "tests.support.stub_service")
    monkeypatch.setattr(supervisor, "_SECONDS_BETWEEN_ROUNDS", 0.05)
    yield Services(registry, home)
    for record in registry.records():
        open_target(Settings()).remove(record.submission_id)


def test_after_a_reboot_all_that_is_needed_comes_back_and_nothing_else(services, registry):
    earliest, previous, champion = (services.champion() for _ in range(3))
    pinned, first_member, second_member = services.start(pinned=True), services.start(), services.start()
    make_blend(registry, [first_member, second_member], by="a test")
    needed = [champion, previous, first_member, second_member, pinned]
    for name in (earliest, *needed):
        services.kill(name)
    reap(registry, Settings())
    set_paused(registry, True)

    with services.supervisor.running():
        eventually(lambda: all(map(services.is_serving, needed)), 60)

    assert [(each.record.submission_id, each.is_champion) for each in services.outages] == [
        (name, name == champion) for name in needed
    ]
    assert registry.get(earliest).status == "inactive"


def test_rounds_rest_while_all_is_well_and_a_death_ends_the_rest(services, monkeypatch):
    def counted():
        rounds.append(now())
        return wanted()

    def has_rested():
        return rounds and now() - rounds[-1] > timedelta(seconds=0.3)

    champion, rounds, wanted = services.champion(), [], services.supervisor._wanted
    monkeypatch.setattr(services.supervisor, "_wanted", counted)
    monkeypatch.setattr(supervisor, "_IDLE_ROUNDS", 10**6)
    with services.supervisor.running():
        eventually(has_rested, 30)
        services.kill(champion)
        eventually(lambda: services.is_serving(champion), 30)


@pytest.mark.parametrize("mender", ["the supervisor", "activate"])
@pytest.mark.parametrize("fault", ["stopped", "hung"])
def test_a_frozen_service_is_replaced(services, registry, home, monkeypatch, fault, mender):
    champion = services.champion()
    frozen = services.process(champion)
    if fault == "stopped":
        os.kill(frozen.pid, signal.SIGSTOP)
        eventually(frozen.is_stopped, 10)
    else:
        (home / "hung").write_text(str(frozen.pid))

    with monkeypatch.context() as impatient:
        impatient.setattr(health, "_PATIENCE_SECONDS", 0)
        impatient.setattr(local, "_HEALTH_SECONDS", 0.1)
        if mender == "activate":
            ensure_active(registry, champion, **WHO)
        else:
            services.supervisor.restore()

    assert (services.is_serving(champion), frozen.is_alive()) == (True, False)
    assert registry.get(champion).history[-2].why == (health.GONE if fault == "stopped" else health.FROZEN)


@pytest.mark.slow
def test_a_crash_loop_backs_off_and_says_why_and_a_steady_service_starts_afresh(services, home, monkeypatch):
    def restore_after(seconds):
        nonlocal clock
        clock += timedelta(seconds=seconds)
        before = len(services.outages)
        services.supervisor.restore()
        return len(services.outages) > before

    clock, champion = now(), services.champion()
    monkeypatch.setattr(health, "now", lambda: clock)
    (home / "crash").touch()
    services.kill(champion)
    assert restore_after(0)
    for delay in (5, 10, 20, 40, 80, 160, 300, 300):
        assert (restore_after(delay - 1), restore_after(1)) == (False, True)
    assert (services.outages[-1].attempt, "Out of luck." in services.outages[-1].cause) == (9, True)

    (home / "crash").unlink()
    assert restore_after(300)
    assert (services.is_serving(champion), services.registry.get(champion).error) == (True, None)
    services.kill(champion)
    assert not restore_after(299)
    assert restore_after(1)

    # This time it lasts.
    clock = now()
    health.note_failed_start(services.registry, champion)
    monkeypatch.setattr(health, "_STEADY", timedelta(0))
    services.kill(champion)
    assert (restore_after(0), services.outages[-1].attempt) == (True, 1)


def test_a_person_can_stop_one_that_is_down_or_starting(services, registry, home):
    down, starting = services.champion(), services.champion()
    services.kill(down)
    reap(registry, Settings())
    deactivate(registry, down, force=True, **WHO)
    (home / "slow").touch()
    services.kill(starting)
    with services.supervisor.running():
        eventually(
            lambda: registry.get(starting).runs and open_target(Settings()).list_resources().get(starting), 30
        )
        deactivate(registry, starting, force=True, **WHO)
        (home / "slow").unlink()
        eventually(lambda: not registry.get(starting).runs, 30)

    assert services.supervisor.restore() == []
    assert (registry.records("deployed"), open_target(Settings()).list_resources()) == ([], {})


def test_a_command_waits_for_a_start_under_way_and_a_second_supervisor_leaves_it(
    services, registry, home, caplog
):
    caplog.set_level("INFO", "greenroom")
    champion = services.champion()
    (home / "slow").touch()
    services.kill(champion)
    with services.supervisor.running(), ThreadPoolExecutor() as pool:
        eventually(lambda: registry.get(champion).runs, 30)
        command = pool.submit(ensure_active, registry, champion, **WHO)
        eventually(lambda: "which is being started" in caplog.text, 30)
        assert Supervisor(registry, services.outages.append).restore() == []
        (home / "slow").unlink()
        assert command.result(30).status == "deployed"
    assert [change.status for change in registry.get(champion).history[2:]] == ["inactive", "deployed"]


def test_a_start_is_given_up_with_its_supervisor_and_taken_up_after_a_killed_one(services, registry, home):
    champion = services.champion()
    (home / "slow").touch()
    services.kill(champion)
    with services.supervisor.running():
        eventually(
            lambda: registry.get(champion).runs and open_target(Settings()).list_resources().get(champion), 30
        )
    assert (registry.get(champion).runs, open_target(Settings()).list_resources()) == ({}, {})

    eventually(lambda: not services.supervisor._starts[champion].is_alive(), 30)
    (home / "slow").unlink()
    health.forget_lost(registry, champion)
    registry.set(champion, runs={"activate": Run(process=dead_process())})
    assert services.supervisor.restore() == [champion]


def test_a_rollback_brings_back_the_new_previous_champion(services, registry):
    earliest, _, _ = (services.champion() for _ in range(3))
    assert keep_within_limits(registry, 2) == [earliest]
    rollback(registry, **WHO)
    assert (services.supervisor.restore(), services.outages) == ([earliest], [])


def test_a_measure_that_ends_while_the_service_starts_again_still_owes_the_verdict(registry):
    submission_id = deployed(registry, runs={"score": Run(), "activate": Run()}).submission_id
    assert runs.end(registry, submission_id, "score")


def test_a_target_that_is_down_does_not_end_the_supervision(services, monkeypatch, caplog):
    def unreachable(record):
        raise GreenroomError("The target is down.")

    champion = services.champion()
    with services.supervisor.running():
        with monkeypatch.context() as outage:
            outage.setattr(health, "why_down", unreachable)
            services.kill(champion)
            eventually(lambda: "The target is down." in caplog.text, 30)
        eventually(lambda: services.is_serving(champion), 30)
    assert caplog.text.count("The target is down.") == 1


def test_one_that_is_pinned_after_it_was_lost_comes_back(services, registry):
    before, after = services.start(), services.start()
    for name in (before, after):
        note_lost_service(registry, name)
    registry.set(before, pinned=True)
    assert services.supervisor.restore() == [before]
    set_pinned(registry, after, True)
    assert services.supervisor.restore() == [after]
