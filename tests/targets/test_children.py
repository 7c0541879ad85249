import sys
from pathlib import Path

from greenroom.errors import GreenroomError, TransientError
from greenroom.serving.spec import OUTAGE_EXIT_STATUS
from greenroom.system.processes import Process
from greenroom.targets.children import Children, child_ended, read_started
from tests.support.platform import eventually


def test_a_child_depends_on_no_working_directory_of_its_starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREENROOM_HOME", "home")
    monkeypatch.setenv("HF_HOME", "cache")
    Path("home").mkdir()
    show = "import os; print(os.getcwd(), os.environ['GREENROOM_HOME'], os.environ['HF_HOME'])"
    Children(Path("home"), "/dev/shm").start(
        "job", Path("identity"), [sys.executable, "-c", show], Path("log")
    ).wait()
    assert Path("log").read_text().split() == [str(tmp_path / name) for name in ("home", "home", "cache")]


def test_the_workers_of_an_engine_that_was_killed_are_ended_too(tmp_path):
    children, identity, log = Children(tmp_path, "/dev/shm"), tmp_path / "identity", tmp_path / "log"
    engine = children.start("engine", identity, ["sh", "-c", "sleep 60 & echo $!; wait"], log)
    worker = Process.of(int(eventually(log.read_text, 10)))
    engine.kill()
    engine.wait()

    Children(tmp_path.parent, "/dev/shm").stop(read_started(identity).process)
    assert worker.is_alive()
    children.stop(read_started(identity).process)
    assert worker.wait(10)


def test_only_an_outage_is_worth_another_try():
    assert (
        type(child_ended("The service", OUTAGE_EXIT_STATUS, ["error: The Hub answered 503"]))
        is TransientError
    )
    assert type(child_ended("The service", 2, [])) is GreenroomError
