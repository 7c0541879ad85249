"""A registry that another program has locked: the right result once it lets go, and else a clear error."""

import threading
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from greenroom.errors import TransientError
from greenroom.storage.registry.database import database_url, parse_url
from greenroom.storage.registry.registry import RECORDS, Registry
from tests.support.records import pending

pytestmark = pytest.mark.usefixtures("either_database")

_HOLDS = {
    # On SQLite, only a connection that keeps the whole file to itself shuts readers out.
    "everything": {
        "sqlite": ["PRAGMA locking_mode = EXCLUSIVE", "BEGIN EXCLUSIVE"],
        "postgresql": ["LOCK TABLE submissions"],
    },
    "writers": {"sqlite": ["BEGIN IMMEDIATE"], "postgresql": ["LOCK TABLE log_lines IN SHARE MODE"]},
    "no one": {"sqlite": ["BEGIN", "SELECT * FROM submissions"], "postgresql": ["SELECT * FROM submissions"]},
}


@contextmanager
def locked_against(whom):
    with sa.create_engine(parse_url(database_url()), poolclass=sa.NullPool).connect() as connection:
        for statement in _HOLDS[whom][connection.dialect.name]:
            connection.exec_driver_sql(statement).close()
        yield connection


@pytest.fixture
def impatient(registry, monkeypatch):
    monkeypatch.setattr("greenroom.storage.registry.database._LOCK_SECONDS", 1)
    return Registry.open()


def test_a_lock_that_passes_only_delays(registry):
    submitted = []
    submitter = threading.Thread(target=lambda: submitted.append(pending(registry).submission_id))
    with locked_against("writers"):
        submitter.start()
        submitter.join(0.3)
        assert submitter.is_alive()
    submitter.join()
    assert submitted == ["org-name_v1"]


def test_a_write_that_gives_up_half_done_says_why_and_leaves_nothing(impatient):
    with locked_against("writers"), pytest.raises(TransientError, match="locked by another process for 1 s"):
        pending(impatient)
    assert pending(impatient).submission_id == "org-name_v1"


def test_a_reader_gives_up_too(impatient, registry):
    for each in (impatient, registry):
        each.database._engine.dispose()
    with locked_against("everything"), pytest.raises(TransientError, match="locked by another process"):
        impatient.records()


def test_a_long_read_blocks_no_one(impatient):
    for _ in range(3):
        pending(impatient)
    records = impatient.each_record()
    next(records)
    with locked_against("no one"):
        assert impatient.get(pending(impatient).submission_id).submission_id == "org-name_v4"
    assert [record.submission_id for record in records] == ["org-name_v2", "org-name_v3"]


def test_one_of_our_own_writers_holds_up_writers_alone(impatient):
    with impatient.database.writing():
        assert Registry.open().records() == []
        with pytest.raises(TransientError, match="locked by another process"):
            pending(impatient)


@pytest.mark.parametrize("access", ["reading", "writing"])
def test_an_interrupt_in_a_query_leaves_no_lock_for_the_clean_up_to_wait_for(impatient, monkeypatch, access):
    def execute(cursor, statement, parameters, context):
        cursor.execute(statement, parameters)
        raise KeyboardInterrupt

    pending(impatient)
    with (
        pytest.raises(KeyboardInterrupt) as interrupt,
        monkeypatch.context() as patch,
        getattr(impatient.database, access)() as connection,
    ):
        patch.setattr(connection.dialect, "do_execute", execute)
        connection.execute(RECORDS)
    assert interrupt.tb  # It is still held, as it is during a run's clean-up.
    assert pending(impatient).submission_id == "org-name_v2"


def test_a_read_inside_a_write_is_part_of_its_transaction(registry):
    with registry.database.writing() as outer, registry.database.reading() as inner:
        assert inner is outer
    assert registry.records() == []
