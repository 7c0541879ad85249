import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.errors import TransientError
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.s3 import lease
from tests.support.requirements import ROOT

_HOLDER = """
import sys
from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store
with open_store(Settings.model_validate_json(sys.argv[1])).lock("a"):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_workers_that_share_only_the_bucket_take_turns(settings, bucket):
    def count(_):
        store = open_store(settings)
        for _ in range(3):
            with store.lock("counter"):
                store.write("counter", (store.read("counter") or b"") + b"x")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (open_store(settings).read("counter"), bucket.keys()) == (b"x" * 12, ["greenroom/counter"])


def test_the_lock_of_a_killed_holder_lapses(store, settings, bucket, monkeypatch):
    command = [sys.executable, "-c", _HOLDER, settings.model_dump_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        assert holder.stdout.readline() == b"held\n"
        holder.kill()
    with store.lock("a", wait=False) as is_taken:
        assert not is_taken
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1)
    with store.lock("a") as is_taken:
        assert is_taken
    assert bucket.keys() == []


def test_a_holder_renews_its_lock_and_once_it_could_not_changes_nothing(store, settings, proxy, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    with store.lock("a"):
        time.sleep(4.1)
        with open_store(settings).lock("a", wait=False) as is_taken:
            assert not is_taken
        store.write("file", b"in time")

        proxy.spoil("PUT .*/locks/", "drop")
        time.sleep(2.6)
        proxy.heal()
        for change in (lambda: store.write("file", b"too late"), lambda: store.delete("file")):
            with pytest.raises(TransientError, match="could not be renewed"):
                change()
    assert store.read("file") == b"in time"
