import pytest

from greenroom.errors import BadInputError
from greenroom.pipeline.lifecycle.capacity import keep_within_limits, must_wait_for_room
from greenroom.pipeline.lifecycle.champion import current_champion, promote, rollback
from greenroom.pipeline.lifecycle.transitions import deactivate, note_lost_service, teardown
from greenroom.storage.records.record import Run
from greenroom.storage.records.results import Decision
from greenroom.storage.registry.champion_history import read_champions
from tests.support.records import deployed

WHO = {"by": "a test", "why": "to see"}


def champions(registry, count):
    """Their ids, the present one last."""
    return [promote(registry, deployed(registry).submission_id, **WHO).submission_id for _ in range(count)]


def test_each_rollback_goes_one_champion_further_back(registry):
    assert current_champion(registry) is None
    first, second, third = champions(registry, 3)
    promote(registry, third, **WHO)
    assert current_champion(registry).submission_id == third
    assert [rollback(registry, **WHO).submission_id for _ in range(2)] == [second, first]
    with pytest.raises(BadInputError, match=f"{first} is the only champion"):
        rollback(registry, **WHO)
    assert "in a rollback: to see" in registry.log_lines(third)[-1].message


def test_a_champion_that_returns_stands_in_the_line_once(registry):
    first, second = champions(registry, 2)
    promote(registry, first, **WHO)
    assert [promotion.submission_id for promotion in read_champions(registry)] == [first, second]


@pytest.mark.parametrize("decision", [None, Decision(verdict="inconclusive", gates=())])
def test_one_that_did_not_ship_needs_force_and_that_is_recorded(registry, decision):
    submission_id = deployed(registry, decision=decision).submission_id
    with pytest.raises(BadInputError, match="--force"):
        promote(registry, submission_id, **WHO)
    promote(registry, submission_id, force=True, **WHO)
    assert read_champions(registry)[0].forced
    assert "with --force" in registry.log_lines(submission_id)[-1].message


def test_a_champion_must_be_deployed(registry):
    first, second = champions(registry, 2)
    note_lost_service(registry, first)
    for change in (lambda: rollback(registry, **WHO), lambda: promote(registry, first, force=True, **WHO)):
        with pytest.raises(BadInputError, match="must be deployed"):
            change()
    assert current_champion(registry).submission_id == second


def test_the_last_two_stay_live_when_room_is_made(registry):
    first, second, *_ = champions(registry, 4)
    assert keep_within_limits(registry, 1) == [first, second]
    assert not must_wait_for_room(registry, 2)
    deployed(registry, runs={"score": Run()})
    assert must_wait_for_room(registry, 3)


def test_removing_a_recent_champion_by_hand_needs_force(registry):
    first, second, third, fourth = champions(registry, 4)
    for remove, spared in ((deactivate, [third, fourth]), (teardown, [second, third, fourth])):
        for submission_id in spared:
            with pytest.raises(BadInputError, match=r"champion.*--force"):
                remove(registry, submission_id, **WHO)
    assert deactivate(registry, second, **WHO).status == "inactive"
    assert teardown(registry, first, **WHO).status == "torndown"

    assert teardown(registry, fourth, force=True, **WHO).history[-1].why == "to see (with --force)"
    assert current_champion(registry).submission_id == third
