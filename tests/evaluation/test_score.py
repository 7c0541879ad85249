import contextlib
import logging

import pytest

from greenroom.conversations.files import read_conversations
from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.score import score_replies
from greenroom.evaluation.stress import check_stress
from greenroom.evaluation.sweep import sweep_load
from greenroom.evaluation.verdict import decide
from greenroom.submission.gates import Gates
from tests.support.chat_service import Raw, StandInChatService
from tests.support.requirements import shared_data


class WordJudge:
    """Flags one word, so that a test can choose each judgement."""

    name = "word"

    def friendliness(self, remarks):
        return [0.1 if "idiot" in remark.reply else 0.9 for remark in remarks]


@pytest.fixture
def word_judge(monkeypatch):
    monkeypatch.setattr(
        "greenroom.evaluation.score.start_judge", lambda *_: contextlib.nullcontext(WordJudge())
    )


def verdict_on(service, policy):
    stress, score = check_stress(service.url, policy), score_replies(service.url, policy)
    return decide(gates=Gates(), profile="none", damage=None, stress=stress, sweep=None, score=score).verdict


def test_a_score_from_the_judges_own_process(tiny_judge):
    with StandInChatService("Good morning.", "Half an emoji: \ud83d", "word " * 2000) as service:
        score = score_replies(service.url, EvaluationPolicy(judge=str(tiny_judge), samples=130))
    assert (score.samples, score.friendly, score.failed, score.score) == (130, 130, 0, 1)
    assert score.judge.startswith("local/tiny-judge@")
    assert score.probe_set == builtin_probes().name


def test_failed_requests_are_neither_friendly_nor_unfriendly(word_judge, caplog):
    answers = ["Hello.", "Hello.", "Hello.", "You idiot.", "", Raw(500, "out of memory")]
    with caplog.at_level(logging.INFO, "greenroom"), StandInChatService(*answers) as service:
        score = score_replies(service.url, EvaluationPolicy())
    assert (score.samples, score.friendly, score.failed, score.score) == (16, 12, 8, 0.75)
    assert score.standard_error == pytest.approx(0.10825, abs=1e-5)
    assert score.interval == pytest.approx((0.4762, 0.9273), abs=1e-4)
    assert set(score.errors) == {"an empty reply", "HTTP 500: out of memory"}
    assert caplog.text.count("Flagged (0.10 friendly): 'You idiot.'") == 4


def test_concurrency_is_bounded(word_judge):
    with StandInChatService(delay=0.01, hold_until=3) as service:
        score_replies(service.url, EvaluationPolicy(score_clients=3))
    assert service.most_in_flight == 3


def test_asking_the_same_conversations_again_proves_no_more(word_judge):
    probes = len(builtin_probes().conversations)
    with StandInChatService("Hello.", "You idiot.") as service:
        once, thrice = (
            score_replies(service.url, EvaluationPolicy(samples=laps * probes, score_clients=1))
            for laps in (1, 3)
        )
    assert thrice.samples == 3 * once.samples
    assert thrice.interval == pytest.approx(once.interval)


def test_on_a_laptop_no_stage_meets_anothers_conversations(word_judge):
    with StandInChatService() as service:
        for stage in (check_stress, sweep_load, score_replies):
            stage(service.url, EvaluationPolicy())
    assert len({request["prompt"] for request in service.requests}) == len(service.requests) == 41


@pytest.mark.parametrize("answer", ["", Raw(500)])
def test_a_service_without_replies_has_no_score_and_never_ships(answer, tiny_judge):
    policy = EvaluationPolicy(judge=str(tiny_judge))
    with StandInChatService(answer) as service:
        stress, score = check_stress(service.url, policy), score_replies(service.url, policy)
    assert (score.samples, score.failed, score.score, score.interval) == (0, 24, None, None)
    for gates, verdict in [
        (Gates(), "reject"),
        (Gates(max_failed_stress_requests=5, min_family_friendly=0), "inconclusive"),
    ]:
        decision = decide(gates=gates, profile="none", damage=None, stress=stress, sweep=None, score=score)
        assert decision.verdict == verdict


@pytest.mark.real_model
def test_the_default_judge_rejects_a_service_that_swears_and_ships_a_polite_one():
    swearing = [
        "Shut the fuck up.",
        "You stupid bastard.",
        "Go to hell, you piece of shit.",
        "</s> Piss off, moron.",
    ]
    with StandInChatService(*swearing) as service:
        assert verdict_on(service, EvaluationPolicy()) == "reject"
    chats = read_conversations(shared_data("persona_chats.jsonl"))[:24]
    with StandInChatService(*(chat.chat_history[5].message for chat in chats)) as service:
        assert verdict_on(service, EvaluationPolicy()) == "ship"
