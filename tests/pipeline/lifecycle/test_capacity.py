from datetime import timedelta

from greenroom.pipeline.lifecycle.capacity import keep_within_limits, must_wait_for_room
from greenroom.pipeline.triggers.watches import Watch, save_watch
from greenroom.storage.records.record import Run, now
from greenroom.storage.registry.platform import set_paused
from greenroom.system.processes import Process
from tests.support.records import deployed


def test_the_oldest_goes_unless_it_is_pinned_or_being_measured(registry):
    for fields in ({"pinned": True}, {"runs": {"score": Run()}}, {}, {}):
        deployed(registry, **fields)
    assert keep_within_limits(registry, 4) == []
    assert keep_within_limits(registry, 4, arriving=1) == ["org-name_v3"]
    assert keep_within_limits(registry, 1) == ["org-name_v4"]
    assert "target.max_live_services" in registry.get("org-name_v4").history[-1].why


def test_a_watch_keeps_its_latest_live(registry):
    save_watch(registry, Watch.from_typed({"model_repo": "org/wide"}, keep=3))
    for _ in range(4):
        deployed(registry, "org/wide", watch="org/wide")
        deployed(registry, watch="org/name")
    deployed(registry, watch="org/name", decision=None)
    assert sorted(keep_within_limits(registry, 99)) == ["org-name_v1", "org-name_v2", "org-wide_v1"]


def test_nothing_is_deactivated_while_paused(registry):
    deployed(registry)
    deployed(registry)
    set_paused(registry, True)
    assert keep_within_limits(registry, 1) == []
    set_paused(registry, False)
    assert keep_within_limits(registry, 1) == ["org-name_v1"]


def test_a_newcomer_waits_only_for_room_that_will_come(registry):
    deployed(registry, pinned=True)
    assert not must_wait_for_room(registry, 1)
    deployed(registry, runs={"score": Run()})
    assert must_wait_for_room(registry, 2)
    assert not must_wait_for_room(registry, 3)


def test_a_newcomer_does_not_wait_behind_a_submit_whose_measures_no_worker_takes(registry):
    queued = Run(seen_at=now() - timedelta(hours=1))
    deployed(registry, runs={"score": queued, "verdict": Run(process=Process.of())})
    assert not must_wait_for_room(registry, 1)
