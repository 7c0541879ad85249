import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from greenroom.errors import DeadlineError
from greenroom.evaluation.completions import StreamReader
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.measures.sweep import SWEEP, sweep_load
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.traffic import OpenLoop
from greenroom.evaluation.verdict import run_measures
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import Level
from greenroom.submission.gates import Gates
from tests.support.chat_service import Raw, StandInChatService
from tests.support.paced_server import paced_server


def sweep_of(service, **policy):
    return sweep_load(Endpoint(service.url), EvaluationPolicy(**{"warmup_requests": 0, **policy}))


def test_each_level_keeps_its_clients_busy():
    with StandInChatService(delay=0.1) as service:
        sweep = sweep_of(service, sweep_clients=(4, 1, 2, 4), sweep_requests=3)
    assert [(level.batch_size, level.requests, level.failed) for level in sweep.levels] == [
        (1, 3, 0),
        (2, 4, 0),
        (4, 4, 0),
    ]
    for level in sweep.levels:
        assert 0.1 <= level.ttft_p50 <= level.latency_p50 <= level.latency_p90
        assert level.throughput <= level.batch_size / 0.1


def test_the_first_token_is_timed_apart_from_the_rest():
    with paced_server(first_token=0.2, inter_token=0.1, tokens=6) as url:
        policy = EvaluationPolicy(sweep_clients=(2,), warmup_requests=0)
        (level,) = sweep_load(Endpoint(url), policy).levels
    assert (level.ttft_mean >= 0.2, level.latency_mean >= 0.7) == (True, True)
    assert 0 < 5 * level.inter_token_mean <= level.latency_mean - level.ttft_mean


def test_warming_up_enters_no_level():
    with StandInChatService(Raw(503), Raw(503), *["Hello."] * 3) as service:
        (level,) = sweep_of(service, warmup_requests=2, sweep_clients=(1,), sweep_requests=3).levels
    assert (len(service.requests), level.requests, level.failed) == (5, 3, 0)


def test_no_client_waits_for_a_connection():
    with StandInChatService(hold_until=256) as service:
        sweep = sweep_of(service, sweep_clients=(256,), request_timeout=20)
    assert (service.most_in_flight, sweep.levels[0].failed) == (256, 0)


def test_an_open_loop_waits_for_no_answer():
    with StandInChatService(hold_until=20) as service:
        sweep = sweep_of(service, sweep_clients=(), sweep_rates=(100,), sweep_requests=20, request_timeout=20)
    (level,) = sweep.open_loop
    assert (sweep.levels, service.most_in_flight, level.rate, level.failed) == ((), 20, 100, 0)


def test_arrivals_are_poisson_at_the_rate():
    arrivals = OpenLoop(50).arrivals(5000)
    short_gaps = sum(later - earlier < 1 / 50 for earlier, later in pairwise(arrivals))
    assert (arrivals[-1], short_gaps / 5000) == (pytest.approx(100, rel=0.01), pytest.approx(0.632, abs=0.02))


def test_a_client_that_cannot_keep_up_says_so(monkeypatch, caplog):
    feed = StreamReader.feed
    monkeypatch.setattr(StreamReader, "feed", lambda *arguments: (time.sleep(0.05), feed(*arguments)))
    with StandInChatService() as service:
        (level,) = sweep_of(service, sweep_clients=(4,)).levels
    assert (level.client_bound, "this client is the bottleneck" in caplog.text) == (True, True)


def test_no_prompt_opens_like_another():
    with StandInChatService() as service:
        sweep_load(Endpoint.of_service(service.url), EvaluationPolicy(sweep_clients=(8,), sweep_requests=96))
    assert len({request["cache_salt"] for request in service.requests}) == 98
    for place in (0, 1):
        assert len({request["messages"][place]["content"][:8] for request in service.requests}) == 98


def words_sent(service):
    return [sum(len(each["content"].split()) for each in request["messages"]) for request in service.requests]


@pytest.mark.parametrize(("setting", "words"), [(None, 300), (700, 700)])
def test_prompts_are_as_long_as_a_chat_that_has_gone_on(setting, words):
    with StandInChatService() as service:
        sweep_of(service, sweep_clients=(1,), sweep_requests=40, sweep_prompt_words=setting)
    assert all(0.75 * words < sent < 1.25 * words for sent in words_sent(service))
    for request in service.requests:
        roles = [message["role"] for message in request["messages"]]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]


def test_your_own_conversations_are_lengthened_only_if_you_ask(tmp_path):
    (data := tmp_path / "mine.csv").write_text("message\nGood morning to you\n")
    with StandInChatService() as service:
        for words in (None, 100):
            sweep_of(service, sweep_clients=(1,), sweep_requests=1, data=str(data), sweep_prompt_words=words)
    as_it_is, lengthened = words_sent(service)
    assert as_it_is < 10 < 75 < lengthened


def test_failed_requests_are_not_throughput():
    with StandInChatService(Raw(500, "broken")) as service:
        sweep = sweep_of(service, sweep_clients=(2,))
    (level,) = sweep.levels
    assert (level.throughput, level.latency_mean, level.ttft_mean, sweep.throughput_3p7s) == (
        0,
        None,
        None,
        None,
    )
    assert (level.failed, level.errors) == (2, ("HTTP 500: broken",))


def test_throughputs_at_a_latency_follow_from_the_levels(golden, monkeypatch):
    levels = {level["batch_size"]: level for level in golden["profile"]["latencies"]}
    monkeypatch.setattr(
        "greenroom.evaluation.measures.sweep.summarize_level",
        lambda pace, *_: Level(**levels[pace.clients], requests=1, failed=0),
    )
    with StandInChatService() as service:
        sweep = sweep_of(service, sweep_clients=tuple(levels), latency_budget=levels[8]["latency_mean"])
    assert (sweep.throughput_3p7s, sweep.throughput_at_budget) == (golden["profile"]["throughput_3p7s"], 1.66)


def test_a_level_that_sheds_load_gives_no_throughput_at_a_latency(monkeypatch):
    def level(pace, *_):
        latency, failed = {1: (1, 0), 2: (2, 0), 64: (3.7, 90)}[pace.clients]
        latencies = dict.fromkeys(("latency_mean", "latency_p50", "latency_p90"), latency)
        return Level(batch_size=pace.clients, throughput=1, requests=100, failed=failed, **latencies)

    monkeypatch.setattr("greenroom.evaluation.measures.sweep.summarize_level", level)
    with StandInChatService() as service:
        sweep = sweep_of(service, sweep_clients=(1, 2, 64), latency_budget=1.5)
    assert (sweep.throughput_3p7s, sweep.throughput_at_budget) == (None, 1)


def test_a_sweep_never_overlaps_a_score_on_one_machine(word_judge, sampled_model, score_replies):
    def sweep_of(service, **policy):
        return run_measures(
            Subject("profile", sampled_model(service.url), EvaluationPolicy(**policy), Gates())
        ).sweep

    began, may_end = threading.Event(), threading.Event()

    def held(_):
        began.set()
        may_end.wait(20)
        return "Hello."

    with ThreadPoolExecutor() as pool, StandInChatService(held) as scored, StandInChatService() as profiled:
        scoring = pool.submit(score_replies, sampled_model(scored.url), EvaluationPolicy(), Gates())
        began.wait(20)
        with pytest.raises(DeadlineError, match="another measurement on this machine"):
            sweep_of(profiled, profile_deadline=0.3)
        assert not profiled.requests
        may_end.set()
        assert sweep_of(profiled).levels and scoring.result().samples


LOOP = "and so on " * 12


@pytest.fixture
def profile(sampled_model):
    def run(*answers, gates=None, **policy):
        policy = EvaluationPolicy(fluency_model=None, **policy)
        with StandInChatService(*answers) as service:
            subject = Subject("profile", sampled_model(service.url), policy, gates or Gates(), is_warm=True)
            return run_measures(subject).sweep

    return run


def failed_gates(sweep):
    return {gate.gate: gate.reason for gate in SWEEP.gates(sweep, Gates()) if gate.outcome != "pass"}


def test_a_model_that_breaks_only_in_long_chats_is_rejected_and_no_later_sweep_clears_that(profile):
    broken, sound = profile(LOOP), profile(*["Good morning."] * 7, LOOP)
    (reason,) = failed_gates(broken).values()
    assert "8 of 8 replies (100%) loop" in reason
    assert (failed_gates(sound), sound.replies, sound.faults[0].count) == ({}, 8, 1)
    assert (SWEEP.settles(sound, broken, None), SWEEP.settles(broken, sound, None)) == (False, True)
    assert not failed_gates(profile(LOOP, gates=Gates(health=False)))


def test_what_the_teams_own_bot_does_is_no_fault_under_load(profile, tmp_path):
    tagged = "<mood>glad</mood> Good morning."
    chats = [
        [{"role": "user", "content": f"Hello {n}"}, {"role": "assistant", "content": tagged}]
        for n in range(12)
    ]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    assert not failed_gates(profile(tagged, data=str(file)))
    assert list(failed_gates(profile(tagged))) == ["health_under_load"]
