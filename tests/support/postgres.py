"""A real PostgreSQL server, started once for the test run. It checks passwords."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.requirements import only_with_all, program
from tests.support.seaweed import free_ports

USER, PASSWORD = "greenroom", "open-sesame"


@dataclass
class Postgres:
    port: int

    def url(self, database):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


def _program(name):
    # Debian keeps the server's programs off PATH. Those come first: `nobody` cannot run a copy in root's home.
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or program(name)


@contextmanager
def running_postgres():
    only_with_all()
    # PostgreSQL refuses to run as root, and no other user can enter pytest's own folders.
    account = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="greenroom-postgres-") as name:
        folder, server = Path(name), Postgres(*free_ports(1))
        (folder / "password").write_text(PASSWORD)
        for path in (folder, folder / "password") if account else ():
            shutil.chown(path, account["user"])
        setup = [
            "-U",
            USER,
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-EUTF8",
        ]
        options = ["-F", "-h", "127.0.0.1", "-p", str(server.port), "-k", "", "-N", "300"]
        with (folder / "log").open("wb") as log:
            how = {"cwd": folder, "stdout": log, "stderr": log, **account}
            made = subprocess.run([_program("initdb"), "-D", "data", *setup], **how)
            assert made.returncode == 0, (folder / "log").read_text()
            with subprocess.Popen([_program("postgres"), "-D", "data", *options], **how) as process:
                try:
                    _wait_until_ready(server, process, folder / "log")
                    yield server
                finally:
                    process.send_signal(signal.SIGQUIT)


def _wait_until_ready(server, process, log):
    import psycopg

    end = time.monotonic() + 120
    while True:
        with suppress(psycopg.OperationalError):
            server.execute("SELECT 1")
            return
        assert process.poll() is None and time.monotonic() < end, log.read_text()
        time.sleep(0.05)


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def either_database(request, home, monkeypatch):
    """Runs a test on both databases: `registry`, and any child process, opens the one that has its turn."""
    if request.param == "postgresql":
        monkeypatch.setenv("GREENROOM_DATABASE_URL", request.getfixturevalue("postgres_url"))
    return request.param
