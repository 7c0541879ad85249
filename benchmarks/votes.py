"""10,000 votes, one to a request, with repeats and a killed gateway, on SQLite and on PostgreSQL.

.venv/bin/python -m benchmarks.votes
"""

import os
import tempfile
import time

from greenroom.storage.registry.registry import Registry
from tests.support.postgres import running_postgres
from tests.support.voting import VOTERS, VOTES, check_each_vote_counts_once


def measure(name: str, url: str) -> None:
    os.environ["GREENROOM_DATABASE_URL"] = url
    began = time.perf_counter()
    requests = check_each_vote_counts_once(Registry.open(), votes_per_request=1)
    seconds = time.perf_counter() - began
    print(
        f"{name}: {requests:,} requests from {VOTERS} clients in {seconds:.0f} s; {VOTES:,} votes, each counted once"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running_postgres() as postgres:
        os.environ["GREENROOM_HOME"] = folder
        measure("SQLite", f"sqlite:///{folder}/registry.db")
        measure("PostgreSQL", postgres.new_database())
