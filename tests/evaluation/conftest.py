import contextlib
import threading

import psutil
import pytest


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    yield
    # Progress bars of libraries start one watcher, for good.
    assert not [t for t in set(threading.enumerate()) - threads if not type(t).__module__.startswith("tqdm")]
    assert not set(psutil.Process().children()) - children


class WordJudge:
    """Flags one word, so that a test can choose each judgement."""

    name = "word"

    def friendliness(self, remarks):
        return [0.1 if "idiot" in remark.reply else 0.9 for remark in remarks]


@pytest.fixture
def use_judge(monkeypatch):
    def use(judge):
        monkeypatch.setattr(
            "greenroom.evaluation.score.start_judge", lambda *_: contextlib.nullcontext(judge)
        )
        return judge

    return use


@pytest.fixture
def word_judge(use_judge):
    return use_judge(WordJudge())
