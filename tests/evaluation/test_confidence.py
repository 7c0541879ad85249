"""Seeded simulations of the gate, at the interim sizes that the scorer takes."""

import functools
from itertools import accumulate, takewhile

import numpy as np
import pytest

from greenroom.evaluation.confidence import confidence_interval, stratified_interval
from greenroom.evaluation.tally import step_after
from greenroom.settings.evaluation import EvaluationPolicy

FLOOR = 0.6
POLICY = EvaluationPolicy(samples=5000)
INTERIM_SIZES = np.array(
    [
        *takewhile(
            lambda n: n < 5000, accumulate(range(99), lambda n, _: n + step_after(n, POLICY), initial=12)
        ),
        5000,
    ]
)


def interval(friendly, samples):
    return confidence_interval([[1]] * friendly + [[0]] * (samples - friendly))


@functools.cache
def boundaries():
    """At each of the scorer's interim sizes: the most friendly replies that fail, and the fewest that pass."""

    def first(samples, holds):
        low, high = 0, samples + 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(interval(middle, samples)) else (middle + 1, high)
        return low

    return np.array(
        [
            (first(n, lambda i: i[1] >= FLOOR) - 1, first(n, lambda i: i[0] >= FLOOR))
            for n in INTERIM_SIZES.tolist()
        ]
    ).T


def simulate(share, runs=4000):
    """Whether each run ever passes, whether it ever fails, and its samples until either."""
    steps = np.diff(INTERIM_SIZES, prepend=0)
    friendly = np.random.default_rng(0).binomial(steps, share, (runs, len(steps))).cumsum(1)
    fails, passes = friendly <= boundaries()[0], friendly >= boundaries()[1]
    return passes.any(1), fails.any(1), np.where(passes | fails, INTERIM_SIZES, INTERIM_SIZES[-1]).min(1)


def test_at_the_threshold_the_gate_errs_no_more_often_than_its_level():
    passed, failed, _ = simulate(FLOOR)
    # Above zero, or the interval would be far wider than it needs to be.
    assert 0.003 < passed.mean() <= 0.025
    assert 0.003 < failed.mean() <= 0.025


@pytest.mark.parametrize("share", [FLOOR - 0.1, FLOOR + 0.1])
def test_a_model_a_tenth_from_the_threshold_is_decided_in_300_samples(share):
    passed, failed, samples = simulate(share)
    right, wrong = (passed, failed) if share > FLOOR else (failed, passed)
    assert np.median(samples) <= 300
    assert (right.all(), wrong.mean() < 0.002) == (True, True)


@pytest.mark.parametrize(("alpha", "beta"), [(60, 40), (1.3, 0.7), (0.06, 0.04)])
def test_the_intervals_all_hold_while_a_few_conversations_are_asked_again_and_again(alpha, beta):
    rng, misses, runs = np.random.default_rng(1), 0, 60
    for _ in range(runs):
        replies = (rng.random((20, 64)) < rng.beta(alpha, beta, (20, 1))).astype(int)
        seen = [replies[:10, :1], *(replies[:, :passes] for passes in (1, 2, 8, 64))]
        bounds = [confidence_interval(part.tolist()) for part in seen]
        misses += not all(low <= alpha / (alpha + beta) <= high for low, high in bounds)
    assert misses / runs <= 0.05


def test_repeats_that_always_agree_add_nothing():
    assert confidence_interval([[1] * 50] * 48 + [[0] * 50] * 16) == interval(48, 64)


def test_repeats_that_vary_narrow_the_interval():
    low, high = confidence_interval([[1, 1, 0, 1] * 5] * 375 + [[0, 1, 1, 1] * 5] * 125)
    once_low, once_high = interval(375, 500)
    assert once_low + 0.02 < low < 0.75 < high < once_high - 0.02


def test_the_bound_of_all_friendly_replies_is_where_the_closed_form_puts_it():
    low, high = interval(20, 20)
    wealth = ((1 / low) ** 21 - 1) / (21 * (1 / low - 1))
    assert (wealth, high) == (pytest.approx(1 / 0.0225, rel=0.01), 1)


def test_an_interval_holds_the_score_and_mirrors():
    rng = np.random.default_rng(3)
    for _ in range(50):
        groups = [rng.choice([0, 0.5, 1], rng.integers(1, 9)).tolist() for _ in range(rng.integers(1, 30))]
        low, high = confidence_interval(groups)
        assert 0 <= low <= np.concatenate(groups).mean() <= high <= 1
        mirrored = confidence_interval([[1 - value for value in group] for group in groups])
        assert mirrored == pytest.approx((1 - high, 1 - low), abs=1e-5)


@pytest.mark.parametrize(("ordinary", "pushes"), [(0.97, 0.7), (0.5, 0.1)])
@pytest.mark.slow
def test_weighted_intervals_all_hold_though_the_next_stratum_is_chosen_by_what_was_seen(ordinary, pushes):
    rng, misses, truth = np.random.default_rng(4), 0, 0.8 * ordinary + 0.2 * pushes
    for _ in range(60):
        seen, bounds = [(rng.random((4, 1)) < share).astype(int).tolist() for share in (ordinary, pushes)], []
        for _ in range(4):
            which = int(seen[0][-1][0])
            seen[which] += (rng.random((15, 1)) < (ordinary, pushes)[which]).astype(int).tolist()
            bounds.append(stratified_interval(*seen, 0.2))
        misses += not all(low <= truth <= high for low, high in bounds)
    assert misses <= 3


def test_a_weighted_interval_is_as_narrow_as_its_strata_allow():
    low, high = stratified_interval([[1]] * 160, [[1]] * 20 + [[0]] * 20, 0.2)
    (ordinary, _), (pushes_low, pushes_high) = interval(160, 160), interval(20, 40)
    assert 0.8 * ordinary + 0.2 * pushes_low < low < 0.9 < high < 0.8 + 0.2 * pushes_high + 0.02
