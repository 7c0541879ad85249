import random
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from greenroom.evaluation.statistics import Tally, percentiles, share_interval, standard_error, throughput_at


def independent(friendly, judged):
    return [Tally(1, 1)] * friendly + [Tally(0, 1)] * (judged - friendly)


def test_reference_percentiles_and_means(golden):
    for run in golden["stress"]:
        assert percentiles(run["latencies"]) == pytest.approx(run["percentiles"], rel=1e-12)
        assert fmean(run["latencies"]) == pytest.approx(run["mean"], rel=1e-12)


def test_reference_throughput(golden):
    means = {level["batch_size"]: level["latency_mean"] for level in golden["profile"]["latencies"]}
    assert throughput_at(3.7, means) == golden["profile"]["throughput_3p7s"]


def test_reference_standard_error(golden):
    score = golden["family_friendly"]
    assert standard_error(score["friendly"], score["samples"]) == pytest.approx(
        score["standard_error"], rel=1e-12
    )


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ({}, None),
        ({1: 1.0, 2: 3.6}, None),
        ({1: 3.8, 2: 5.0}, None),
        ({1: 3.7, 2: 5.0}, 0.27),
        ({1: 3.7, 2: 3.7}, 0.27),
        ({4: 3.7, 1: 1.0}, 1.08),
        ({1: 2.7, 3: 4.7, 5: 3.0, 8: 9.0}, 0.54),
    ],
)
def test_throughput_is_taken_at_the_first_crossing_and_never_extrapolated(means, expected):
    assert throughput_at(3.7, means) == expected


def test_throughput_of_a_saturated_server_is_its_rate():
    rng = random.Random(0)
    for _ in range(100):
        rate = rng.uniform(0.5, 50)
        means = {clients: clients / rate for clients in [1, *rng.sample(range(2, 200), 4), 200]}
        assert throughput_at(3.7, means) == pytest.approx(rate, abs=0.0051)


def test_percentiles_rise_stay_in_range_and_ignore_order():
    rng = random.Random(1)
    for _ in range(100):
        values = [rng.expovariate(1) for _ in range(rng.randint(1, 30))]
        found = [min(values), *percentiles(values).values(), max(values)]
        assert found == sorted(found)
        assert percentiles(sorted(values)) == percentiles(values)


@pytest.mark.parametrize(("friendly", "judged"), [(0, 1), (1, 1), (0, 24), (20, 24), (24, 24), (3224, 5000)])
def test_interval_of_distinct_conversations_is_the_exact_binomial_one(friendly, judged):
    exact = stats.binomtest(friendly, judged).proportion_ci(method="exact")
    assert share_interval(independent(friendly, judged)) == pytest.approx(tuple(exact), abs=1e-9)


@pytest.mark.parametrize("judged", [1, 5, 24, 64])
def test_interval_covers_every_share_at_small_budgets(judged):
    counts = np.arange(judged + 1)
    low, high = np.array([share_interval(independent(count, judged)) for count in counts]).T
    for share in np.linspace(0.01, 0.99, 99):
        assert stats.binom.pmf(counts, judged, share)[(low <= share) & (share <= high)].sum() >= 0.95


@pytest.mark.parametrize("repeats", [2, 78])
@pytest.mark.parametrize(("alpha", "beta"), [(60, 40), (1.3, 0.7), (0.06, 0.04), (0.098, 0.002)])
def test_interval_covers_the_share_when_conversations_repeat(repeats, alpha, beta):
    rng = np.random.default_rng(2)
    covered = 0
    for _ in range(400):
        friendly = rng.binomial(repeats, rng.beta(alpha, beta, size=64))
        low, high = share_interval(Tally(count, repeats) for count in friendly.tolist())
        covered += low <= alpha / (alpha + beta) <= high
    assert covered / 400 >= 0.93  # 0.95, less two standard errors of this simulation.


def test_repeats_that_always_agree_add_nothing():
    repeated = [Tally(50, 50)] * 48 + [Tally(0, 50)] * 16
    assert share_interval(repeated) == pytest.approx(share_interval(independent(48, 64)))


def test_repeats_that_vary_narrow_the_interval():
    low, high = share_interval([Tally(36, 50), Tally(39, 50)] * 32)
    assert 0.7 < low < 0.75 < high < 0.8


def test_interval_holds_the_score_and_mirrors():
    rng = random.Random(3)
    for _ in range(200):
        sizes = [rng.randint(1, 9) for _ in range(rng.randint(1, 20))]
        tallies = [Tally(rng.randint(0, size), size) for size in sizes]
        low, high = share_interval(tallies)
        assert 0 <= low <= sum(tally.friendly for tally in tallies) / sum(sizes) <= high <= 1
        mirrored = share_interval(Tally(judged - friendly, judged) for friendly, judged in tallies)
        assert mirrored == pytest.approx((1 - high, 1 - low))
