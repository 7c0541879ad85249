"""The client against stand-ins that have the routes, refusals and rate limits of hosted providers."""

import json
import time
from email.utils import formatdate

import pytest

from greenroom.errors import BadInputError
from greenroom.evaluation.backoff import Backoff, BusyError
from greenroom.evaluation.client import with_model
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.measures.stress import check_stress
from greenroom.evaluation.measures.sweep import sweep_load
from greenroom.evaluation.subject import SampledModel
from greenroom.formats.urls import checked_url
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from greenroom.system.waiting import Deadline, retry_after
from tests.support.chat_service import CutOff, Raw, StandInChatService
from tests.support.scores import KeptSamples

VERSION = "?api-version=2024-10-21"
BUSY = Raw(429, "slow down", {"Retry-After": "0"})


class Azure(StandInChatService):
    chat_route, list_route, key_header = (
        f"/openai/deployments/first/chat/completions{VERSION}",
        None,
        "api-key",
    )


class AzureV1(StandInChatService):
    chat_route, list_route = (
        f"/openai/v1/{route}?api-version=preview" for route in ("chat/completions", "models")
    )


class Gemini(StandInChatService):
    chat_route, list_route = "/v1beta/openai/chat/completions", "/v1beta/openai/models"


class Groq(StandInChatService):
    chat_route, list_route = "/openai/v1/chat/completions", "/openai/v1/models"


class Together(StandInChatService):
    def listing(self):
        return Raw(200, json.dumps([{"id": "first", "type": "chat"}]))


class Anthropic(StandInChatService):
    def listing(self):
        return refusal("Invalid bearer token", 401)


class WithoutVersion(StandInChatService):
    chat_route, list_route = "/inference/chat/completions", None


def refusal(message, status=400, **more):
    return Raw(status, json.dumps({"error": {"message": message, **more}}))


def endpoint_at(url, model=None, key=None):
    endpoint = Endpoint(checked_url(url), model, key, max_tokens=64)
    return with_model(endpoint, how_to_name="--model", how_to_unlock="--api-key-env")


def level_of(endpoint, requests=2):
    policy = EvaluationPolicy(warmup_requests=0, sweep_clients=(2,), sweep_requests=requests)
    return sweep_load(endpoint, policy).levels[0]


@pytest.fixture
def score_of(word_judge, score_replies):
    def score(server, **policy):
        model = SampledModel("first", endpoint_at(server.url), lambda _: KeptSamples())
        return score_replies(model, EvaluationPolicy(**policy), Gates())

    return score


@pytest.mark.parametrize(
    ("provider", "path", "model"),
    [
        (Azure, Azure.chat_route, None),
        (Azure, f"/openai/deployments/first{VERSION}", None),
        (Azure, f"/{VERSION}", "first"),
        (AzureV1, "/openai/v1/?api-version=preview", "first"),
        (Gemini, "/v1beta/openai/", None),
        (Groq, "/openai/v1", None),
        (Groq, "/openai", None),
        (Together, "/v1", None),
        (Anthropic, "/v1/", "first"),
        (WithoutVersion, "/inference", "first"),
    ],
)
def test_a_provider_is_measured_at_the_url_that_it_gives(provider, path, model):
    with provider(key="right") as server:
        level = level_of(endpoint_at(server.url + path, model, "right"))
    assert (level.failed, server.requests[-1]["model"]) == (0, "first")


@pytest.mark.parametrize(
    ("provider", "path", "model", "key", "message"),
    [
        (
            Azure,
            Azure.chat_route,
            None,
            "hunter2",
            r"401: wrong key: \[key\]. Give its key with --api-key-env",
        ),
        (Azure, f"/{VERSION}", None, "right", "names no deployment. Name one with --model"),
        (
            Azure,
            f"/{VERSION}",
            "absent",
            "right",
            "absent/chat/completions.* 404.* Check the URL, and the model",
        ),
        (Anthropic, "/v1", None, "right", "Invalid bearer token.* or name the model with --model"),
        (Gemini, "/v1beta", None, "right", "404.* Check the URL"),
    ],
)
def test_a_wrong_url_or_key_is_refused_before_measuring(provider, path, model, key, message):
    with provider(key="right") as server, pytest.raises(BadInputError, match=message):
        endpoint_at(server.url + path, model, key)


def test_a_server_without_a_list_is_measured_even_if_its_first_answer_fails():
    with WithoutVersion(Raw(500), "Hello.", "Hello.") as server:
        assert level_of(endpoint_at(f"{server.url}/inference", "first")).failed == 0


def test_only_azure_gets_a_key_in_its_own_header():
    azure = f"http://127.0.0.1/openai/deployments/first{VERSION}"
    endpoints = Endpoint(azure, api_key="eyJhbGciOi.token"), Endpoint("http://127.0.0.1", api_key="key")
    assert [list(endpoint.headers) for endpoint in endpoints] == [["Authorization"]] * 2


@pytest.mark.parametrize("length", [170, 270])
def test_no_part_of_a_key_is_left_where_an_error_is_cut_short(length):
    key = "hunter2" * 8
    event = f"data: {json.dumps({'error': 'x' * length + key})}\n\n"
    with StandInChatService(Raw(200, event, {"Content-Type": "text/event-stream"})) as server:
        (error,) = level_of(endpoint_at(server.url, key=key)).errors
    assert ("xxx" in error, "hunt" in error) == (True, False)


@pytest.mark.parametrize(
    ("refused", "answer", "keys"),
    [
        (
            "max_tokens",
            refusal("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
            "max_completion_tokens stream stream_options",
        ),
        ("stream_options", refusal("Unknown parameter: 'stream_options'."), "max_tokens stream"),
        (
            "stream_options",
            Raw(
                422, json.dumps({"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]})
            ),
            "max_tokens stream",
        ),
        ("stream", refusal("Your organization must be verified to stream this model."), "max_tokens"),
    ],
)
def test_a_key_that_is_refused_is_changed_from_then_on(refused, answer, keys):
    with StandInChatService(lambda request: answer if refused in request else "Hello.") as server:
        assert level_of(endpoint_at(server.url), requests=6).failed == 0
    assert len(server.requests) <= 6 + 2
    assert server.requests[-1].keys() == {"model", "messages", *keys.split()}
    assert 64 in server.requests[-1].values()


def test_a_refused_attempt_is_not_timed():
    def answer(request):
        return (
            "Hello."
            if "max_tokens" not in request
            else time.sleep(0.2) or refusal("Use max_completion_tokens")
        )

    with StandInChatService(answer) as server:
        endpoint, start = endpoint_at(server.url), time.perf_counter()
        (latency,) = check_stress(endpoint, EvaluationPolicy(stress_requests=1)).latencies
    assert latency <= time.perf_counter() - start - 0.2


def test_a_change_that_does_not_help_is_not_kept():
    too_long = refusal("'max_tokens' or 'max_completion_tokens' is too large: 64.")
    with StandInChatService(too_long) as server:
        endpoint = endpoint_at(server.url)
        assert level_of(endpoint).errors == (
            "HTTP 400: 'max_tokens' or 'max_completion_tokens' is too large: 64.",
        )
    assert not endpoint.changes


def test_a_template_without_a_system_role_gets_its_text_from_the_user(score_of):
    def answer(request):
        roles = [message["role"] for message in request["messages"]]
        alternate = roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
        return "Hello." if alternate else refusal("Conversation roles must alternate user/assistant/...")

    with StandInChatService(answer) as server:
        assert score_of(server, score_clients=1).samples == 20
    refused, taken = (
        "\n\n".join(each["content"] for each in sent["messages"]) for sent in server.requests[:2]
    )
    assert refused == taken


def test_a_sweep_times_thoughts_that_the_limit_ends_and_says_so(caplog):
    with StandInChatService(CutOff("<think>Let me see")) as server:
        level = level_of(endpoint_at(server.url))
        assert level_of(Endpoint.of_service(server.url)).failed == 2
    assert (level.failed, 0 < level.ttft_mean <= level.latency_mean) == (0, True)
    assert "ended 2 answers while the model was still thinking" in caplog.text
    assert "raise --max-tokens" in caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        CutOff("<think>An idiot, so"),
        refusal("Could not finish the message because max_tokens or model output limit was reached."),
    ],
)
def test_a_score_blames_the_limit_and_not_the_model_for_thoughts_that_it_ends(answer, score_of, word_judge):
    with StandInChatService(answer) as server:
        score = score_of(server)
    assert (score.failed, score.flaws, word_judge.read) == (20, None, [])
    assert score.errors == (
        "the limit of tokens came before the model's thoughts had ended; raise --max-tokens",
    )


def test_the_judge_never_reads_thoughts(score_of, word_judge):
    with StandInChatService("<think>An idiot.</think>Hello.") as server:
        assert score_of(server).friendly == 20
    assert {reply for _, reply in word_judge.read} == {"Hello."}


@pytest.mark.parametrize("busy", [BUSY, Raw(503, "", {"Retry-After": "0"}), Raw(429), Raw(529)])
def test_a_score_waits_for_a_busy_server_and_a_sweep_counts_it(busy, score_of, monkeypatch):
    monkeypatch.setattr("greenroom.evaluation.backoff._FIRST_PAUSE", 0.01)
    with StandInChatService(busy, *["Hello."] * 5) as server:
        score = score_of(server)
        assert (score.samples, score.failed, len(server.requests)) == (20, 0, 24)
        level = level_of(endpoint_at(server.url), requests=6)
    assert (level.failed, level.errors[0][:8], len(server.requests)) == (1, f"HTTP {busy.status}", 30)


def test_a_request_comes_back_no_sooner_than_it_was_told(score_of):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return "Hello." if times[1:] else Raw(429, "", {"retry-after": "0.3"})

    with StandInChatService(answer) as server:
        score_of(server, score_clients=1, samples=2)
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (
            Raw(429, "slow down", {"Retry-After": "86400"}),
            "slow down (a wait of 86400 s would pass the deadline)",
        ),
        (refusal("Add credit.", 429, code="insufficient_quota"), "Add credit."),
    ],
)
def test_a_score_does_not_wait_in_vain(answer, error, score_of):
    with StandInChatService(answer) as server:
        assert (score_of(server).errors, len(server.requests)) == ((f"HTTP 429: {error}",), 20)


def test_waiting_ends_only_once_the_server_has_answered_nothing_for_long(monkeypatch):
    backoff, clock = Backoff(120, Deadline(7200)), [time.monotonic()]
    monkeypatch.setattr(
        "greenroom.evaluation.backoff.time", type("Clock", (), {"monotonic": lambda: clock[0]})
    )

    def seconds_until_it_gives_up(asked):
        backoff.note_answer()
        start = clock[0]
        with pytest.raises(BusyError, match="still so after"):
            while True:
                clock[0] += backoff.pause_after(BusyError("slow down", asked))
        return clock[0] - start

    assert 120 < seconds_until_it_gives_up(0) < 121
    assert 120 < seconds_until_it_gives_up(None) < 152
    assert 900 < seconds_until_it_gives_up(300) < 904


def test_a_date_without_a_zone_is_not_local_time(monkeypatch):
    with monkeypatch.context() as zoned:
        zoned.setenv("TZ", "EST5")
        time.tzset()
        wait = retry_after({"retry-after": time.asctime(time.gmtime(time.time() + 100))})
    time.tzset()
    assert 50 < wait <= 100


def test_each_way_of_naming_the_wait():
    gemini = json.dumps([{"error": {"code": 429, "details": [{"retryDelay": "33s"}]}}], indent=2)
    assert retry_after({}, gemini) == 33
    assert retry_after({"Retry-After": "2", "Retry-After-Ms": "1500"}) == 1.5
    assert 50 < retry_after({"Retry-After": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert retry_after({"Retry-After": formatdate(0, usegmt=True)}) == 0
    assert {retry_after({"Retry-After": junk}) for junk in ("", "soon", "-1", "nan", "inf")} == {None}
