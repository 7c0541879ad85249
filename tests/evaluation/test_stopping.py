"""The stopping rule's odds: summed exactly for distinct conversations, and simulated where they repeat."""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.results import Score
from greenroom.evaluation.statistics import Tally, share_interval
from greenroom.evaluation.stopping import is_settled, planned_looks
from greenroom.evaluation.verdict import family_friendly_gate
from greenroom.submission.gates import Gates

LAPTOP = EvaluationPolicy()
AT_SCALE = EvaluationPolicy(samples=5000)


class Look(NamedTuple):
    samples: int
    low: float
    high: float
    outcome: str
    is_last: bool


def look_at(tallies, policy, floor):
    friendly, samples = map(sum, zip(*tallies, strict=True))
    interval = share_interval(tallies, len(planned_looks(policy.samples)))
    unused = {"score": None, "standard_error": None, "judge": "", "probe_set": ""}
    score = Score(samples=samples, friendly=friendly, failed=0, interval=interval, **unused)
    gates = Gates(min_family_friendly=floor)
    outcome, _ = family_friendly_gate(score, gates)
    return Look(samples, *interval, outcome, samples == policy.samples or is_settled(score, policy, gates))


@functools.cache
def look_at_distinct(friendly, samples, policy, floor):
    return look_at([Tally(1, 1)] * friendly + [Tally(0, 1)] * (samples - friendly), policy, floor)


def endings(share, policy=LAPTOP, floor=0.6, within=100):
    """Every way for a run of independent samples to end within so many, each with its chance."""
    running = np.ones(1)
    for start, end in pairwise([0, *(look for look in planned_looks(policy.samples) if look <= within)]):
        running = np.convolve(running, stats.binom.pmf(range(end - start + 1), end - start, share))
        for friendly in range(end + 1):
            if (look := look_at_distinct(friendly, end, policy, floor)).is_last:
                yield look, running[friendly]
                running[friendly] = 0


def chance_of(outcome, *run, **options):
    return sum(chance for look, chance in endings(*run, **options) if look.outcome == outcome)


def simulate(rng, shares, policy, floor):
    """One run that goes round conversations, each with a share of its own."""
    asked = np.arange(policy.samples) % len(shares)
    is_friendly = rng.random(policy.samples) < shares[asked]
    for end in planned_looks(policy.samples):
        friendly, judged = np.bincount(asked[:end], is_friendly[:end]).astype(int), np.bincount(asked[:end])
        if (look := look_at(list(map(Tally, friendly.tolist(), judged.tolist())), policy, floor)).is_last:
            return look


def test_looks_rise_to_the_budget():
    assert planned_looks(LAPTOP.samples) == [20, 32, 48, 72, 100]
    for budget in [*range(1, 200), 5000]:
        looks = planned_looks(budget)
        assert looks == sorted(set(looks))
        assert looks[-1] == budget


@pytest.mark.parametrize("floor", [0.3, 0.6, 0.9])
def test_the_interval_at_which_scoring_stops_covers_every_share(floor):
    for share in np.linspace(0.01, 0.99, 99):
        assert (
            sum(chance for look, chance in endings(share, floor=floor) if look.low <= share <= look.high)
            >= 0.95
        )


@pytest.mark.parametrize("floor", [0.3, 0.6, 0.9])
def test_the_gate_seldom_errs_even_at_its_floor(floor):
    assert chance_of("pass", floor - 1e-9, floor=floor) <= 0.025
    assert chance_of("fail", floor, floor=floor) <= 0.025


def test_a_share_of_87_percent_misses_ship_less_than_once_in_200():
    assert chance_of("pass", 0.87) > 1 - 1 / 200


@pytest.mark.parametrize(("share", "passes", "fails", "mean_samples"), [(0.87, 0, 0, 0)])
def test_the_documented_odds(share, passes, fails, mean_samples):
    assert (chance_of("pass", share), chance_of("fail", share)) == pytest.approx((passes, fails), abs=5e-5)
    assert round(sum(look.samples * chance for look, chance in endings(share))) == mean_samples


@pytest.mark.parametrize(("share", "outcome"), [(0.7, "pass"), (0.5, "fail")])
def test_at_scale_most_runs_a_tenth_from_the_floor_are_decided_within_248_samples(share, outcome):
    assert chance_of(outcome, share, AT_SCALE, within=248) > 0.5


# From conversations that are all alike to ones that always go their own way.
@pytest.mark.parametrize(("alpha", "beta"), [(60, 40), (1.2, 0.8), (0.06, 0.04), (0.095, 0.005)])
def test_interval_and_gate_hold_when_conversations_repeat(alpha, beta):
    rng, share = np.random.default_rng(0), alpha / (alpha + beta)
    probes = len(builtin_probes().conversations)
    # With the floor at the true share, every decision is a chance to err, and runs are at their longest.
    ends = [simulate(rng, rng.beta(alpha, beta, probes), AT_SCALE, floor=share) for _ in range(200)]
    assert np.mean([look.low <= share <= look.high for look in ends]) >= 0.95
    assert np.mean([look.outcome == "pass" for look in ends]) <= 0.025
