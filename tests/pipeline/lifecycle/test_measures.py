"""Scoring with a champion, from the registry to the verdict."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from greenroom.arena.blends import make_blend
from greenroom.errors import TransientError
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.champion import promote
from greenroom.pipeline.lifecycle.measures import (
    await_score,
    await_sweep,
    policy_of,
    profile_submission,
    score_submission,
    stress_submission,
)
from greenroom.pipeline.lifecycle.verdict import write_verdict
from greenroom.pipeline.public_record import public_record
from greenroom.settings import Settings
from greenroom.storage.records.record import Run
from greenroom.storage.records.stages import Stage
from tests.support.chat_service import Raw, StandInChatService, refusing_url, word_judge
from tests.support.records import dead_process, deployed
from tests.support.scores import serving
from tests.support.simulation import sound_replies


@pytest.fixture
def score(registry):
    with StandInChatService(word_judge) as judge:

        def run(record):
            policy = policy_of(
                record, {"judge": judge.url, "preference_judge": "", "fluency_model": "", "samples": 12}
            )
            score_submission(registry, record.submission_id, policy)
            return write_verdict(registry, record.submission_id)

        yield run


def test_a_challenger_meets_the_champion_and_the_champion_meets_nobody(registry, score):
    with StandInChatService() as polite, StandInChatService("You idiot.") as rude:
        old, new = deployed(registry, service_url=polite.url), deployed(registry, service_url=rude.url)
        promote(registry, old.submission_id, by="a test", why="set up")
        assert score(old).score.comparison is None
        found = public_record(score(new))
    assert (found["verdict"], found["status"], len(polite.requests)) == ("reject", "inactive", 12)
    comparison = found["champion_comparison"]
    assert (comparison["champion"], comparison["pairs"], comparison["difference"]) == (
        old.submission_id,
        12,
        -1,
    )


def test_a_champion_that_is_a_blend_answers_through_its_members(registry, score):
    with StandInChatService() as one, StandInChatService() as two, StandInChatService("You idiot.") as rude:
        members = [deployed(registry, service_url=service.url).submission_id for service in (one, two)]
        blend = make_blend(registry, members, by="a test")
        promote(registry, blend.submission_id, by="a test", why="set up")
        comparison = score(deployed(registry, service_url=rude.url)).score.comparison
    assert (comparison.champion, comparison.pairs, comparison.difference) == (blend.submission_id, 12, -1)
    assert (len(one.requests) + len(two.requests), len(one.held_out), len(two.held_out)) == (12, 64, 64)


def test_a_blend_whose_members_are_busy_is_waited_for(registry, score):
    answers = (Raw(429, "full", {"Retry-After": "0"}),) * 8 + ("Hello.",) * 12
    with StandInChatService(*answers) as busy, StandInChatService("You idiot.") as rude:
        members = [deployed(registry, service_url=busy.url).submission_id for _ in range(2)]
        promote(registry, make_blend(registry, members, by="a test").submission_id, by="a test", why="set up")
        comparison = score(deployed(registry, service_url=rude.url)).score.comparison
    assert (comparison.pairs, comparison.failed) == (12, 0)


def test_a_blend_whose_members_are_down_leaves_the_champions_gate_undecided(registry, score):
    with refusing_url() as url, StandInChatService(*sound_replies()) as polite:
        members = [deployed(registry, service_url=url).submission_id for _ in range(2)]
        promote(registry, make_blend(registry, members, by="a test").submission_id, by="a test", why="set up")
        decision = score(deployed(registry, service_url=polite.url)).decision
    outcomes = {gate.gate: gate.outcome for gate in decision.gates}
    assert (outcomes["champion"], outcomes["champion_loss"]) == ("undecided", "undecided")


@pytest.mark.parametrize("role", ["champion", "previous champion", "member of a blend"])
def test_one_that_others_need_is_rejected_and_stays_live(role, registry, score):
    with StandInChatService("You idiot.") as rude:
        record, other = deployed(registry, service_url=rude.url), deployed(registry, service_url=rude.url)
        names = [record.submission_id, other.submission_id]
        if role == "member of a blend":
            make_blend(registry, names, by="a test")
        for name in {"champion": names[:1], "previous champion": names}.get(role, []):
            promote(registry, name, by="a test", why="set up")
        record = score(record)
    assert (record.verdict, record.status) == ("reject", "deployed")


def test_the_decision_is_written_even_if_the_service_cannot_be_stopped(registry, score, monkeypatch):
    def fail(*_):
        raise TransientError("The cluster does not answer.")

    monkeypatch.setattr("greenroom.pipeline.lifecycle.transitions.open_target", fail)
    with StandInChatService("You idiot.") as rude:
        record = deployed(registry, service_url=rude.url)
        with pytest.raises(TransientError):
            score(record)
    assert registry.get(record.submission_id).verdict == "reject"


def test_a_submission_goes_on_from_the_samples_of_its_failed_twin(registry, score):
    with StandInChatService() as service:
        lost = score(deployed(registry, service_url=service.url, **serving()))
        registry.update(
            lost.submission_id, lambda record: record.moved_to("failed", by="a test", why="killed")
        )
        twin = deployed(registry, service_url=service.url, **serving())
        again = score(stress_submission(registry, twin.submission_id))
    assert (again.score.samples, len(service.requests)) == (12, 12 + again.stress.requests)


def test_a_rerun_clears_its_own_stages_error_and_keeps_the_settings(registry):
    with StandInChatService() as service:
        before = deployed(registry, service_url=service.url, error="profile: it broke")
        runs.begin(registry, before.submission_id, "profile", None)
        after = profile_submission(registry, before.submission_id, policy_of(before, {"sweep_clients": [3]}))
    assert (after.error, after.settings, len(service.requests)) == (None, before.settings, 3)


SWEEPING = {"stages": (Stage(name="profile", seconds=0, error="It has not finished."),)}


@pytest.mark.parametrize(
    ("waiter", "run_kind", "fields"), [(await_score, "score", {}), (await_sweep, "profile", SWEEPING)]
)
def test_a_sweep_waits_for_a_score_that_is_scheduled_and_a_score_for_a_sweep_under_way(
    registry, waiter, run_kind, fields
):
    record = deployed(registry, runs={run_kind: Run(flow_run_id="queued")}, **fields)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(waiter, registry, record)
        assert not wait([waiting], 0.2).done
        registry.set(record.submission_id, runs={})
        waiting.result(30)


def test_nothing_waits_for_a_dead_run_for_one_that_waits_itself_or_beyond_the_deadline(registry):
    queued, killed = Run(flow_run_id="queued"), Run(flow_run_id="killed", process=dead_process())
    impatient = Settings(evaluation={"score_deadline": 0.01})
    with ThreadPoolExecutor() as pool:
        waiting = [
            pool.submit(await_score, registry, deployed(registry, runs={"score": killed})),
            pool.submit(await_sweep, registry, deployed(registry, runs={"profile": queued})),
            pool.submit(
                await_score, registry, deployed(registry, runs={"score": queued}, settings=impatient)
            ),
        ]
        assert not wait(waiting, 30).not_done
