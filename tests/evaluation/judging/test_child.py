import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from greenroom.errors import BadInputError, DeadlineError, GreenroomError
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.judging.judges import JudgeProcess, Judges
from greenroom.evaluation.judging.process import lending_worker, sharing_worker
from greenroom.settings.evaluation import EvaluationPolicy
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


def children():
    return set(psutil.Process().children())


def refuse(folder):
    """A question that needs no model."""
    with pytest.raises(BadInputError, match="no safetensors"), judge_in_a_child(str(folder), 60) as judge:
        judge.friendliness(INPUTS)


@pytest.mark.slow
def test_a_lent_judge_stays_loaded_for_the_next_run_until_its_files_change(tiny_judge, tmp_path):
    folder, others = shutil.copytree(tiny_judge, tmp_path / "judge"), children()

    def run():
        with judge_in_a_child(str(folder), 60) as judge:
            return judge.name, judge.friendliness(INPUTS), children() - others

    with lending_worker():
        first = run()
        assert (run(), len(first[2])) == (first, 1)
        with (folder / "config.json").open("a") as config:
            config.write("\n")
        name, *rest = run()
        assert (name == first[0], rest) == (False, list(first[1:]))
    assert children() == others


def test_a_submission_within_a_choice_shares_its_worker():
    def worker_of_a_run():
        with JudgeProcess(Deadline(60)):
            return children() - others

    others = children()
    with sharing_worker():
        first = worker_of_a_run()
        with sharing_worker():
            assert (worker_of_a_run(), len(first)) == (first, 1)
        assert children() - others == first
    assert children() == others


def test_a_run_that_finds_the_judge_taken_or_its_lender_gone_starts_its_own(tmp_path):
    others = children()
    with ExitStack() as lending:
        lending.enter_context(lending_worker())
        with judge_in_a_child(str(tmp_path), 60) as borrowed:
            with JudgeProcess(Deadline(60)):
                assert len(children() - others) == 2
            lending.close()
            assert children() == others
            with pytest.raises(BadInputError, match="no safetensors"):
                borrowed.friendliness(INPUTS)


def test_judges_are_preloaded_only_into_a_worker_that_the_score_will_find(tmp_path):
    def workers_after_preloading():
        with Judges(EvaluationPolicy(judge=str(tmp_path)), Deadline(60)) as judges:
            judges.preload(for_health=False, for_preference=False)()
            return children() - others

    others = children()
    assert not workers_after_preloading()
    with lending_worker():
        lent = workers_after_preloading()
        assert (len(lent), children() - others) == (1, lent)
        with JudgeProcess(Deadline(60)):
            assert workers_after_preloading() == lent


def test_a_lent_judge_that_died_or_owes_an_answer_is_replaced(tiny_judge, tmp_path):
    others = children()
    with lending_worker():
        with pytest.raises(DeadlineError), judge_in_a_child(str(tiny_judge), 0.05) as judge:
            judge.friendliness(INPUTS)
        refuse(tmp_path)
        with judge_in_a_child(str(tiny_judge), 60) as judge:
            (children() - others).pop().kill()
            with pytest.raises(GreenroomError, match="was killed"):
                judge.friendliness(INPUTS)
        refuse(tmp_path)


def test_a_lent_judge_gives_its_memory_back_when_nobody_has_asked_for_long(tmp_path):
    others = children()
    with lending_worker(idle_seconds=0.1):
        refuse(tmp_path)
        for _ in polling(20, "the judge to end"):
            if children() == others:
                break
        refuse(tmp_path)
