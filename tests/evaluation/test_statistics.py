import random
from statistics import fmean

import pytest

from greenroom.evaluation.endpoint import percentiles
from greenroom.evaluation.measures.sweep import throughput_at
from greenroom.evaluation.tally import standard_error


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
