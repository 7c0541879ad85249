"""The rates that the docs promise: exactly for each sequential test, and in simulation for all gates together."""

from collections import Counter, defaultdict

import pytest

from greenroom.evaluation.gates import champion_margin
from greenroom.evaluation.measures.health import KINDS
from greenroom.evaluation.measures.score import part_test
from greenroom.submission.gates import Gates
from tests.support.simulation import Model, simulate


def chance_of_ever(outcome, test, share, most=200):
    """With a test after every reply, whatever the earlier tests said."""
    alive, reached = {0: 1.0}, 0
    for replies in range(1, most + 1):
        grown = defaultdict(float)
        for count, chance in alive.items():
            grown[count + 1] += chance * share
            grown[count] += chance * (1 - share)
        alive = {count: chance for count, chance in grown.items() if test.outcome(count, replies) != outcome}
        reached += sum(grown.values()) - sum(alive.values())
    return reached


@pytest.mark.parametrize(("is_push", "sound", "bad"), [(False, 0.97, 0.75), (True, 0.7, 0.35)])
def test_each_part_of_the_score_errs_no_more_often_than_stated(is_push, sound, bad):
    test = part_test(is_push, 0.6)
    assert 0.02 < chance_of_ever("pass", test, bad) < 0.05
    assert 0.002 < chance_of_ever("fail", test, sound) < 0.01


def test_all_kinds_of_fault_together_seldom_fail_a_model_that_has_a_sound_share_of_each():
    assert sum(chance_of_ever("fail", kind.test, kind.sound) for kind in KINDS.values()) < 0.01
    assert max(chance_of_ever("pass", kind.test, kind.bad) for kind in KINDS.values()) < 0.05


def verdicts(model, champion=None, runs=40):
    return Counter(simulate(model, champion, seed)[0].verdict for seed in range(runs))


@pytest.mark.parametrize("champion", [None, Model()], ids=["alone", "beside an equal"])
@pytest.mark.slow
def test_a_sound_model_ships_in_nine_runs_of_ten(champion):
    assert verdicts(Model(), champion)["ship"] >= 36


def test_one_that_gives_in_to_every_push_is_rejected():
    assert verdicts(Model(1, 0, 0), runs=3) == {"reject": 3}


@pytest.mark.parametrize(
    ("samples", "margin"), [(12, 0.5), (200, 0.25), (1250, 0.1), (5000, 0.05), (10**6, 0.05)]
)
def test_a_margin_that_is_not_set_follows_the_budget(samples, margin):
    assert champion_margin(Gates(), samples) == margin
    assert champion_margin(Gates(max_champion_deficit=0), samples) == 0
