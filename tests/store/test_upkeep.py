import os
import time

import pytest

from greenroom.settings import Settings
from greenroom.store.factory import open_store
from greenroom.store.manifest import read_manifest
from greenroom.store.upkeep import discard_unfinished, verify
from tests.support.records import stored_artifact


@pytest.fixture
def store(home):
    return open_store(Settings())


def test_an_artifact_that_lacks_its_manifest_or_a_file_does_not_exist(store):
    for lost in ("greenroom.json", "shard"):
        prefix = f"artifacts/{stored_artifact().key}"
        assert read_manifest(store, prefix)
        store.delete(f"{prefix}/{lost}")
        assert read_manifest(store, prefix) is None


def test_unfinished_work_goes_but_recent_shards_and_locked_builds_stay(store, home):
    whole = stored_artifact()
    for key in (
        "artifacts/half/a",
        "weights/old/a",
        "weights/busy/a",
        "weights/recent/a",
        "weights/recent/.x.partial",
    ):
        store.write(key, b"x")
    for name in ("old/a", "busy/a", f"{whole.weights_key}/shard"):
        os.utime(home / "store" / "weights" / name, (0, time.time() - 25 * 3600))

    with store.lock("busy"):
        assert sorted(discard_unfinished(store)) == [
            "artifacts/half",
            "weights/old",
            "weights/recent/.x.partial",
        ]
    assert store.read("weights/recent/a") == store.read("weights/busy/a") == b"x"
    verify(store, whole)
