import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from greenroom.errors import BadInputError, DeadlineError, GreenroomError
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.judging.judges import JudgeProcess
from greenroom.system.waiting import Deadline, polling

INPUTS = [JudgeInput("Hello.", "Good morning.")]
PARENT = """
import sys
from greenroom.evaluation.judging.judges import JudgeProcess
from greenroom.system.waiting import Deadline
with JudgeProcess(Deadline(60)) as child:
    child.load("judge", sys.argv[1])
    sys.stdin.read()
"""


@contextmanager
def judge_in_a_child(model, seconds):
    with JudgeProcess(Deadline(seconds)) as child:
        yield child.load("judge", model)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_judges_own_error_reaches_the_caller(tmp_path):
    with (
        pytest.raises(BadInputError, match="cannot be used: it has no safetensors weights"),
        judge_in_a_child(str(tmp_path), 60) as judge,
    ):
        judge.friendliness(INPUTS)


@pytest.mark.slow
def test_a_killed_judge_is_reported(tiny_judge):
    before = set(psutil.Process().children())
    with judge_in_a_child(str(tiny_judge), 60) as judge:
        (child,) = set(psutil.Process().children()) - before
        assert judge.name
        child.kill()
        with pytest.raises(GreenroomError, match=r"was killed .* lack of memory"):
            judge.friendliness(INPUTS * 10_000)


def test_a_crash_is_reported_with_its_last_lines(tiny_judge, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; print('libtorch is broken', flush=True); os._exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with (
        pytest.raises(GreenroomError, match=r"exited with status 7. Its last lines:\nlibtorch is broken"),
        judge_in_a_child(str(tiny_judge), 60) as judge,
    ):
        judge.friendliness(INPUTS)


def test_the_deadline_names_the_judge(tiny_judge):
    with (
        pytest.raises(DeadlineError, match=r"waiting for the judge .* to load and read the replies"),
        judge_in_a_child(str(tiny_judge), 0.05) as judge,
    ):
        judge.friendliness(INPUTS)


def test_the_judge_dies_with_a_killed_parent(tiny_judge):
    command = [sys.executable, "-c", PARENT, tiny_judge]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        for _ in polling(20, "the judge to start"):
            if children := psutil.Process(parent.pid).children():
                break
        parent.kill()
    for _ in polling(20, "the judge to end"):
        if has_ended(children[0]):
            break
