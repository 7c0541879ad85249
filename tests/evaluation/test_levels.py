"""A level's figures, from requests whose times are chosen."""

import pytest

from greenroom.evaluation.endpoint import Answer, RequestResult
from greenroom.evaluation.measures.sweep import summarize_level
from greenroom.evaluation.traffic import ClosedLoop, OpenLoop


def answered(sent, ended):
    return RequestResult(0, sent, ended, Answer("Hello.", first_token_at=sent + 0.5, inter_token=0.02))


@pytest.mark.parametrize("clients", [1, 256])
def test_a_server_with_a_fixed_delay_gets_its_exact_figures(clients):
    starts = [client / 1000 + 2 * turn for client in range(clients) for turn in range(3)]
    level = summarize_level(ClosedLoop(clients), [answered(start, start + 2) for start in starts], 0.001)
    figures = (level.throughput, level.latency_p90, level.ttft_mean, level.inter_token_mean)
    assert (figures, level.client_bound) == (pytest.approx((clients / 2, 2, 0.5, 0.02)), False)


def test_a_server_that_answers_one_at_a_time_is_not_flattered():
    level = summarize_level(ClosedLoop(4), [answered(n / 1000, n + 1) for n in range(4)], 0)
    assert level.throughput == pytest.approx(1, rel=0.001)


@pytest.mark.parametrize("requests", [2, 20, 200])
@pytest.mark.parametrize(("capacity", "throughput"), [(100, 10), (4, 4)])
def test_an_open_loop_finds_its_rate_or_the_servers_capacity(capacity, throughput, requests):
    results = [answered(n / 10, 3 + n / min(10, capacity)) for n in range(requests)]
    assert summarize_level(OpenLoop(10), results, 0).throughput == pytest.approx(throughput)


@pytest.mark.parametrize(("lag", "is_bound"), [(0.014, False), (0.016, True)])
def test_the_client_is_the_bottleneck_when_its_lag_shows_in_the_first_token(lag, is_bound):
    assert summarize_level(ClosedLoop(1), [answered(0, 2)], lag).client_bound == is_bound
