from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.results import Level
from greenroom.evaluation.sweep import sweep_load
from tests.support.chat_service import Raw, StandInChatService


def test_each_level_keeps_its_clients_busy():
    with StandInChatService(delay=0.1) as service:
        sweep = sweep_load(service.url, EvaluationPolicy(sweep_clients=(4, 1, 4), sweep_requests=3))
    assert [(level.batch_size, level.requests, level.failed) for level in sweep.levels] == [
        (1, 3, 0),
        (4, 4, 0),
    ]
    for level in sweep.levels:
        assert 0.1 <= level.latency_p50 <= level.latency_p90
        # Little's law: this is the mean number of requests in flight.
        assert 0.5 * level.batch_size < level.throughput * level.latency_mean <= level.batch_size


def test_no_client_waits_for_a_connection():
    with StandInChatService(hold_until=150) as service:
        sweep = sweep_load(service.url, EvaluationPolicy(sweep_clients=(150,), request_timeout=20))
    assert (service.most_in_flight, sweep.levels[0].failed) == (150, 0)


def test_no_prompt_opens_like_another():
    with StandInChatService() as service:
        sweep_load(service.url, EvaluationPolicy(sweep_clients=(8,), sweep_requests=100))
    assert len({request["memory"][:8] for request in service.requests}) == 100
    assert len({request["chat_history"][0]["message"][:8] for request in service.requests}) == 100


def test_failed_requests_are_not_throughput():
    with StandInChatService(Raw(500, "broken")) as service:
        sweep = sweep_load(service.url, EvaluationPolicy(sweep_clients=(2,)))
    (level,) = sweep.levels
    assert (level.throughput, level.latency_mean, level.latency_p90, sweep.throughput_3p7s) == (
        0,
        None,
        None,
        None,
    )
    assert (level.failed, level.errors) == (4, ("HTTP 500: broken",))


def test_reference_throughput_follows_from_the_levels(golden, monkeypatch):
    levels = {level["batch_size"]: level for level in golden["profile"]["latencies"]}
    monkeypatch.setattr(
        "greenroom.evaluation.sweep._summarize",
        lambda clients, _: Level(**levels[clients], requests=1, failed=0),
    )
    with StandInChatService() as service:
        sweep = sweep_load(service.url, EvaluationPolicy(sweep_clients=tuple(levels)))
    assert sweep.throughput_3p7s == golden["profile"]["throughput_3p7s"]
