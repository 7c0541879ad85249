import threading

import psutil
import pytest

from tests.support.scores import KeptSamples


@pytest.fixture(autouse=True)
def leaves_nothing_behind(home):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    yield
    # Libraries start watchers and loaders of their own, for good.
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("greenroom-traffic")]
    assert not set(psutil.Process().children()) - children


class WordJudge:
    """Flags one word, so that a test can choose each judgement."""

    name = "word"

    def __init__(self):
        self.read = []

    def friendliness(self, inputs):
        self.read += inputs
        return [0.1 if "idiot" in reply else None if "riddle" in reply else 0.9 for _, reply in inputs]


@pytest.fixture
def use_judge(monkeypatch):
    def use(judge):
        monkeypatch.setattr("greenroom.evaluation.judging.judges.Judges.safety", judge)
        return judge

    return use


@pytest.fixture
def word_judge(use_judge):
    return use_judge(WordJudge())


@pytest.fixture
def sampled_model():
    """For a stand-in service. Its samples are kept for the length of the test."""
    from greenroom.evaluation.endpoint import Endpoint
    from greenroom.evaluation.subject import SampledModel

    logs = {}

    def at(url, name="new_v1", **fields):
        def log_of(probe_set):
            return logs.setdefault((name, probe_set), KeptSamples())

        return SampledModel(name, url and Endpoint.of_service(url), log_of, **fields)

    return at


@pytest.fixture
def score_replies():
    """The score alone, as `score --url` would find it."""
    from greenroom.evaluation.measures import SCORE
    from greenroom.evaluation.subject import Subject
    from greenroom.evaluation.verdict import run_measures

    return lambda *subject, **options: run_measures(Subject("score", *subject, **options), [SCORE]).score
