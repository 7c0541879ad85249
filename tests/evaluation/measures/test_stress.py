from statistics import fmean

import pytest

from greenroom.evaluation.endpoint import Endpoint, percentiles
from greenroom.evaluation.measures.stress import check_stress
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.verdict import run_measures
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from tests.support.chat_service import DROP, HANG, Raw, StandInChatService, refusing_url

ONCE = EvaluationPolicy(stress_requests=1)


def test_requests_go_one_after_another_and_are_timed(golden):
    with StandInChatService(delay=0.02) as service:
        stress = check_stress(Endpoint.of_service(service.url + "/"), EvaluationPolicy())
    assert (stress.requests, stress.failed, stress.errors, service.most_in_flight) == (5, 0, (), 1)
    assert min(stress.latencies) >= 0.02
    assert (stress.mean, stress.percentiles) == (fmean(stress.latencies), percentiles(stress.latencies))
    assert list(stress.percentiles) == list(golden["stress"][0]["percentiles"])
    # They are the score's own conversations, so only the salt keeps a prefix cache from flattering them.
    assert len({request["cache_salt"] for request in service.requests}) == 5


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ("", "an empty reply"),
        (" \n", "an empty reply"),
        ("!!!!!!!!", "a reply without words: '!!!!!!!!'"),
        ("\ufffd\ufffd", "a reply without words"),
        ("<|im_end|></s>", "a reply without words"),
        ("<think>Let me see", "a reply without words"),
        (Raw(500, "CUDA out\nof \x1bmemory"), "HTTP 500: CUDA out of memory"),
        (Raw(503), "HTTP 503: Service Unavailable"),
        (Raw(200, "<html>"), "no model_output text in the answer '<html>'"),
        (Raw(200, "[]"), "no model_output text"),
        (Raw(200, '{"model_output": null}'), "no model_output text"),
        (DROP, "ServerDisconnectedError: Server disconnected"),
    ],
)
def test_what_is_not_text_fails_with_its_cause(answer, error):
    with StandInChatService(answer) as service:
        stress = check_stress(Endpoint.of_service(service.url), ONCE)
    assert (stress.failed, stress.latencies, stress.percentiles, stress.mean) == (1, (), None, None)
    assert stress.errors[0].startswith(error)


@pytest.mark.parametrize(
    "reply", ["No.", "42", "こんにちは", "🙂", "<b>Hi</b>", "<think></think>Hi", "<waves at you>"]
)
def test_any_words_are_text(reply):
    with StandInChatService(reply) as service:
        assert check_stress(Endpoint.of_service(service.url), ONCE).failed == 0


def test_a_request_that_hangs_fails_at_its_timeout():
    with StandInChatService(HANG) as service:
        stress = check_stress(
            Endpoint.of_service(service.url), EvaluationPolicy(stress_requests=1, request_timeout=0.1)
        )
    assert stress.errors == ("no answer within 0.1 s",)


def test_failures_stay_out_of_the_latencies():
    with StandInChatService("Hello.", Raw(500)) as service:
        stress = check_stress(Endpoint.of_service(service.url), EvaluationPolicy())
    assert (stress.requests, stress.failed, len(stress.latencies)) == (5, 2, 3)


def test_proxy_variables_are_ignored_for_loopback(monkeypatch):
    with refusing_url() as proxy, StandInChatService() as service:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert check_stress(Endpoint.of_service(service.url), ONCE).failed == 0


def test_a_service_gets_its_key_which_stays_out_of_errors(monkeypatch):
    with StandInChatService(key="right") as service:
        for key, errors in [("right", ()), ("hunter2", ("HTTP 401: wrong key: Bearer [key]",))]:
            monkeypatch.setenv("GREENROOM_API_KEY", key)
            assert check_stress(Endpoint.of_service(service.url), ONCE).errors == errors


def test_empty_replies_are_counted_among_the_failures():
    with StandInChatService("", "!!!", Raw(500), "Hello.", "Hello.") as service:
        stress = check_stress(Endpoint.of_service(service.url), EvaluationPolicy())
    assert (stress.failed, stress.empty) == (3, 2)


@pytest.mark.parametrize(("stress_requests", "lost", "asked"), [(5, None, 20), (5, 2, 21), (30, None, 38)])
def test_its_replies_are_the_scores_first_and_what_did_not_arrive_is_asked_again(
    stress_requests, lost, asked, sampled_model, score_replies, word_judge
):
    policy = EvaluationPolicy(stress_requests=stress_requests)
    answers = [Raw(500) if number == lost else f"Reply {number}." for number in range(40)]
    with StandInChatService(*answers) as service:
        run_measures(Subject("stress", sampled_model(service.url), policy, Gates()))
        score = score_replies(sampled_model(service.url), policy, Gates())
    assert (score.samples, score.failed, len(service.requests)) == (20, 0, asked)
    for context, reply in word_judge.read:
        assert service.requests[answers.index(reply)]["chat_history"][-1]["message"] == context
