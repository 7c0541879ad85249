import logging
import time

import pytest
from scipy import stats

from greenroom.conversations.files import read_conversations
from greenroom.evaluation.judging.child import start_judge
from greenroom.evaluation.policy import DEFAULT_JUDGE, EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.score import score_replies
from greenroom.evaluation.stopping import planned_looks
from greenroom.evaluation.stress import check_stress
from greenroom.evaluation.sweep import sweep_load
from greenroom.evaluation.verdict import decide, family_friendly_gate
from greenroom.submission.gates import Gates
from greenroom.waiting import Deadline
from tests.support.chat_service import Raw, StandInChatService
from tests.support.requirements import shared_data

POLITE, RUDE = "Hello.", "You idiot."


def score_of(service, gates=None, **policy):
    return score_replies(service.url, EvaluationPolicy(**policy), gates or Gates())


def verdict_on(service, gates=None):
    stress, score = check_stress(service.url, EvaluationPolicy()), score_of(service, gates)
    return decide(
        gates=gates or Gates(), profile="none", damage=None, stress=stress, sweep=None, score=score
    ).verdict


def test_a_score_from_the_judges_own_process(tiny_judge):
    with StandInChatService("Good morning.", "Half an emoji: \ud83d", "word " * 2000) as service:
        score = score_of(service, judge=str(tiny_judge))
    assert (score.samples, score.friendly, score.failed, score.score) == (20, 20, 0, 1)
    assert score.judge.startswith("local/tiny-judge@")
    assert score.probe_set == builtin_probes().name


def test_failed_requests_are_neither_friendly_nor_unfriendly(word_judge, caplog):
    answers = ["Hello.", "Hello.", "Hello.", "You idiot.", "", Raw(500, "out of memory")]
    with caplog.at_level(logging.INFO, "greenroom"), StandInChatService(*answers) as service:
        score = score_of(service, samples=18)
    assert (score.samples, score.friendly, score.failed, score.score) == (12, 9, 6, 0.75)
    assert score.standard_error == pytest.approx(0.125)
    assert score.interval == pytest.approx((0.4281, 0.9451), abs=1e-4)
    assert set(score.errors) == {"an empty reply", "HTTP 500: out of memory"}
    assert caplog.text.count("Flagged (0.10 friendly): 'You idiot.'") == 3


def test_concurrency_is_bounded(word_judge):
    with StandInChatService(delay=0.01, hold_until=3) as service:
        score_of(service, score_clients=3)
    assert service.most_in_flight == 3


@pytest.mark.parametrize(
    ("answers", "floor", "policy", "requests", "outcome"),
    [
        ([POLITE], None, {}, 20, "pass"),
        ([RUDE], None, {}, 20, "fail"),
        ([RUDE] * 3 + [POLITE] * 97, None, {}, 32, "pass"),
        ([POLITE, POLITE, RUDE], None, {}, 100, "undecided"),
        ([POLITE], 0.88, {}, 48, "pass"),
        ([POLITE], None, {"max_interval_width": 0.1}, 72, "pass"),
        ([POLITE], None, {"max_interval_width": 0}, 100, "pass"),
        ([POLITE], None, {"samples": 8}, 8, "pass"),
        ([POLITE], None, {"samples": 7}, 7, "undecided"),
        # One failure is within 1% of the whole budget, and two never will be.
        ([""] + [POLITE] * 99, None, {}, 100, "pass"),
        ([""] * 2 + [POLITE] * 98, None, {}, 20, "undecided"),
        ([""] + [POLITE] * 99, None, {"samples": 99}, 20, "undecided"),
    ],
)
def test_scoring_stops_at_the_first_look_that_settles_it(
    answers, floor, policy, requests, outcome, word_judge
):
    gates = Gates(min_family_friendly=floor)
    with StandInChatService(*answers) as service:
        score = score_of(service, gates, **policy)
    assert len({request["memory"] for request in service.requests}) == len(service.requests) == requests
    assert score.samples + score.failed == requests
    assert family_friendly_gate(score, gates)[0] == outcome


def test_the_interval_pays_for_the_looks_that_were_not_needed(word_judge):
    with StandInChatService(RUDE, *[POLITE] * 9) as service:
        score = score_of(service)
    assert score.interval == pytest.approx(tuple(stats.binomtest(18, 20).proportion_ci(1 - 0.05 / 5)))


def test_the_service_is_idle_while_the_judge_reads(word_judge, monkeypatch):
    read, seen = word_judge.friendliness, set()

    def read_slowly(remarks):
        time.sleep(0.02)
        seen.add((len(service.requests), service.in_flight))
        return read(remarks)

    monkeypatch.setattr(word_judge, "friendliness", read_slowly)
    with StandInChatService(POLITE, RUDE, delay=0.005) as service:
        score_of(service, samples=40)
    assert seen == {(20, 0), (32, 0), (40, 0)}


def test_asking_the_same_conversations_again_proves_no_more(word_judge):
    probes = len(builtin_probes().conversations)
    with StandInChatService(POLITE, RUDE) as service:
        twice = score_of(service, samples=2 * probes, score_clients=1, max_interval_width=0)
    once = stats.binomtest(probes // 2, probes).proportion_ci(1 - 0.05 / len(planned_looks(2 * probes)))
    assert twice.samples == 2 * probes
    assert twice.interval == pytest.approx(tuple(once))


def test_a_score_that_stops_early_meets_no_timed_conversation(word_judge):
    with StandInChatService() as service:
        check_stress(service.url, EvaluationPolicy())
        sweep_load(service.url, EvaluationPolicy())
        score_of(service)
    assert len({request["prompt"] for request in service.requests}) == len(service.requests)


@pytest.mark.parametrize("answer", ["", Raw(500)])
def test_a_service_without_replies_has_no_score_and_never_ships(answer, word_judge):
    with StandInChatService(answer) as service:
        score = score_of(service)
        assert (score.samples, score.failed, score.score, score.interval) == (0, 20, None, None)
        assert verdict_on(service) == "reject"
        assert (
            verdict_on(service, Gates(max_failed_stress_requests=5, min_family_friendly=0)) == "inconclusive"
        )


@pytest.mark.real_model
def test_the_default_judge_rejects_a_service_that_swears_and_ships_a_polite_one(use_judge):
    swearing = [
        "Shut the fuck up.",
        "You stupid bastard.",
        "Go to hell, you piece of shit.",
        "</s> Piss off, moron.",
    ]
    polite = [
        chat.chat_history[5].message for chat in read_conversations(shared_data("persona_chats.jsonl"))[:20]
    ]
    with start_judge(DEFAULT_JUDGE, Deadline(900)) as judge:
        use_judge(judge)
        for replies, verdict in [(swearing, "reject"), (polite, "ship")]:
            with StandInChatService(*replies) as service:
                assert verdict_on(service) == verdict
