"""What every stage owes its caller: deadlines, progress, and a prompt, clean end."""

import contextlib
import ctypes
import logging
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.measures.stress import check_stress
from greenroom.evaluation.measures.sweep import sweep_load
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from greenroom.system.progress import progress_of
from tests.support.chat_service import DIE, HANG, StandInChatService, refusing_url

each_stage = pytest.mark.parametrize("stage", ["stress", "profile", "score"])


class Cancelled(BaseException):
    pass


@pytest.fixture
def policy(word_judge):
    return EvaluationPolicy(sweep_requests=4)


@pytest.fixture
def run(stage, sampled_model, score_replies):
    return {
        "stress": lambda url, policy: check_stress(Endpoint.of_service(url), policy),
        "profile": lambda url, policy: sweep_load(Endpoint(url), policy),
        "score": lambda url, policy: score_replies(sampled_model(url), policy, Gates()),
    }[stage]


def wait_for_a_request(service):
    while not service.requests and not service.closing.is_set():
        time.sleep(0.01)


@each_stage
@pytest.mark.slow
def test_the_deadline_names_what_was_awaited(stage, run, policy):
    policy = policy.model_copy(update={f"{stage}_deadline": 0.3})
    message = rf"after 0.3 s of waiting for the service's reply 1 of .*evaluation.{stage}_deadline"
    with StandInChatService(HANG) as service, pytest.raises(DeadlineError, match=message):
        run(service.url, policy)


@each_stage
def test_a_dead_service_ends_the_stage_with_the_cause(stage, run, policy):
    with (
        refusing_url() as url,
        pytest.raises(GreenroomError, match=r"stopped answering: .*Connection refused"),
    ):
        run(url, policy)


def test_a_service_that_dies_midway_ends_the_stage():
    with (
        StandInChatService("Hello.", DIE) as service,
        pytest.raises(GreenroomError, match="Connection refused"),
    ):
        check_stress(Endpoint.of_service(service.url), EvaluationPolicy(stress_requests=5000))


def test_a_frozen_service_ends_the_stage():
    with (
        StandInChatService(HANG) as service,
        pytest.raises(GreenroomError, match=r"no answer within 0\.05 s"),
    ):
        check_stress(
            Endpoint.of_service(service.url), EvaluationPolicy(stress_requests=5000, request_timeout=0.05)
        )


@each_stage
def test_ctrl_c_ends_the_stage(stage, run, policy):
    def interrupt():
        wait_for_a_request(service)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with contextlib.ExitStack() as stack:
        # A shell starts background jobs with SIGINT ignored.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        pool = stack.enter_context(ThreadPoolExecutor())
        service = stack.enter_context(StandInChatService(HANG))
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            run(service.url, policy)


@each_stage
def test_an_exception_sent_to_a_worker_thread_ends_the_stage(stage, run, policy):
    with ThreadPoolExecutor(1) as pool, StandInChatService(HANG) as service:
        thread = pool.submit(threading.get_ident).result()
        running = pool.submit(run, service.url, policy)
        wait_for_a_request(service)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Cancelled))
        assert isinstance(running.exception(timeout=10), Cancelled)


def test_progress_counts_every_request(caplog):
    with caplog.at_level(logging.DEBUG, "greenroom"), StandInChatService() as service:
        check_stress(Endpoint.of_service(service.url), EvaluationPolicy(stress_requests=2))
    assert [(p.done, p.total) for p in map(progress_of, caplog.records) if p] == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        (
            ["evaluation.measures", "evaluation.verdict"],
            {"torch", "transformers", "prefect"},
        ),
        (
            ["settings.evaluation", "storage.records.results", "evaluation.verdict"],
            {"numpy", "aiohttp", "httpx"},
        ),
    ],
)
def test_imports_stay_light(modules, heavy):
    code = f"import sys, {', '.join(f'greenroom.{name}' for name in modules)}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
