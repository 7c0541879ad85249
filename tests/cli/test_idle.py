"""What keeps a process that runs for months small and quiet. tests/flows/test_with_a_worker.py has the worker."""

import os
import sqlite3
import threading
from contextlib import closing

import pytest
from prefect.settings import Settings as PrefectSettings

from greenroom.blocks import HubBlock
from greenroom.blocks.platform import load_hub, own_environment
from greenroom.cli.hosting.embedded import _server_environment
from greenroom.cli.hosting.server import compact
from greenroom.cli.progress import showing_progress
from greenroom.system import progress


@pytest.mark.parametrize(("kept", "shrinks"), [(10, True), (90, False)])
def test_a_database_that_is_mostly_deleted_rows_shrinks(tmp_path, kept, shrinks):
    compact(file := tmp_path / "a home?" / "prefect.db")
    file.parent.mkdir()
    compact(file)
    assert not file.exists()
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE runs (text)")
        database.executemany("INSERT INTO runs VALUES (?)", [["x" * 4000]] * 100)
        database.execute("DELETE FROM runs WHERE rowid > ?", [kept])
    before = file.stat().st_size
    compact(file)
    assert (file.stat().st_size < before / 2) == shrinks
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (kept,)


@pytest.mark.parametrize("is_for_up", [True, False])
def test_only_the_server_of_up_schedules_runs(monkeypatch, is_for_up):
    for name, value in _server_environment("http://127.0.0.1:4200/api", is_full=is_for_up).items():
        monkeypatch.setenv(name, value)
    assert PrefectSettings().server.services.scheduler.enabled == is_for_up


def test_a_terminal_is_redrawn_only_while_there_is_a_bar(monkeypatch, capsys):
    def redrawing():
        threads = [each for each in threading.enumerate() if type(each).__module__ == "rich.live"]
        return sum(not thread.done.is_set() for thread in threads)

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with showing_progress():
        counts = [redrawing()]
        for label, done in (("shards", 1), ("shards", 2), ("layers", 1)):
            progress.report(label, done, 2)
            counts.append(redrawing())
    assert [*counts, redrawing()] == [0, 1, 0, 1, 0]
    assert "layers" in capsys.readouterr().err


def test_a_token_that_has_left_the_block_leaves_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_own")
    seen = []
    for token in ("hf_first", "hf_second", None):
        monkeypatch.setattr(HubBlock, "saved_or_default", lambda token=token: HubBlock(token=token))
        load_hub()
        seen.append(os.environ["HF_TOKEN"])
        assert own_environment()["HF_TOKEN"] == "hf_own"
    assert seen == ["hf_first", "hf_second", "hf_own"]
