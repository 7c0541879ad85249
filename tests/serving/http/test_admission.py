import json
import socket
from contextlib import ExitStack
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from greenroom.arena.rules import retire
from greenroom.settings.arena import ArenaSettings
from greenroom.targets.local import LocalTarget
from tests.serving.running import wait_for
from tests.support.records import deployed

# Far more than can be written before the test hangs up.
ENDLESS = {"prompt": ["Hello"] * 64, "max_tokens": 2000, "ignore_eos": True}


def metric(service, name):
    families = text_string_to_metric_families(service.get("/metrics").text)
    return sum(s.value for family in families for s in family.samples if s.name == f"greenroom_{name}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_its_clients_leave(service, stream):
    body = json.dumps(ENDLESS | {"stream": stream})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with ExitStack() as clients:
        for _ in range(4):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", service.base_url.port)))
            client.sendall(request.encode())
        wait_for(lambda: metric(service, "running") == 4)
        refused = service.post("/v1/completions", json={"prompt": "Hi"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert service.get("/health").json() == {"status": "ok", "gpu_counts": {}}
    wait_for(lambda: metric(service, "running") + metric(service, "queue_depth") == 0, seconds=20)
    assert service.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


def test_a_request_to_the_services_own_url_keeps_it_from_retiring_as_idle(service, registry, monkeypatch):
    monkeypatch.setattr(LocalTarget, "is_answering", lambda *_: True)
    busy, idle = deployed(registry, service_url=str(service.base_url)), deployed(registry)
    for record in (busy, idle):
        aged = (change.model_copy(update={"at": change.at - timedelta(days=8)}) for change in record.history)
        registry.set(record.submission_id, history=tuple(aged))
    service.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
    retire(registry, ArenaSettings())
    assert [record.status for record in registry.records()] == ["deployed", "inactive"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_no_web_page_reaches_a_service_that_has_no_key(service, headers):
    routes = ["POST /chat", "POST /v1/completions", "POST /unknown", "GET /metrics", "GET /health"]
    assert {service.request(*route.split(), headers=headers).status_code for route in routes} == {403}
    assert service.get("/v1/models", headers={"Host": "localhost:1"}).status_code == 200


def test_metrics_count_tokens_and_first_tokens(service):
    names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    before = [metric(service, name) for name in names]
    service.post("/v1/completions", json={"prompt": [5, 6, 7], "n": 2, "max_tokens": 4, "ignore_eos": True})
    assert [metric(service, name) - old for name, old in zip(names, before, strict=True)] == [3, 8, 1]
