import os
import time

import pytest

from greenroom.errors import GreenroomError
from greenroom.settings import Settings
from greenroom.storage.artifacts.artifact import read_manifest, write_manifest
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.upkeep import discard_unfinished, verify
from greenroom.system.digests import key_of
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


def test_unfinished_work_goes_but_recent_shards_locked_builds_and_others_files_stay(store, home):
    whole, (half, old, busy, recent) = stored_artifact(), map(key_of, range(4))
    kept = [f"weights/{busy}/a", f"weights/{recent}/a", "weights/my-model/a", "artifacts/my-plots/a"]
    for key in (f"artifacts/{half}/a", f"weights/{old}/a", f"weights/{recent}/.x.partial", *kept):
        store.write(key, b"x")
    for name in (f"{old}/a", f"{busy}/a", "my-model/a", f"{whole.weights_key}/shard"):
        os.utime(home / "store" / "weights" / name, (0, time.time() - 25 * 3600))

    with store.lock(busy):
        gone = discard_unfinished(store)
    assert set(gone) == {f"artifacts/{half}", f"weights/{old}", f"weights/{recent}/.x.partial"}
    assert [store.read(key) for key in kept] == [b"x"] * len(kept)
    verify(store, whole)


def test_a_damaged_tokenizer_costs_the_artifact_but_not_its_weights(store):
    artifact = stored_artifact()
    prefix = f"artifacts/{artifact.key}"
    manifest = read_manifest(store, prefix)
    files = manifest.files | {"tokenizer.json": manifest.files["shard"]}
    store.write(f"{prefix}/tokenizer.json", b"weighty")
    write_manifest(store, prefix, manifest.model_copy(update={"files": files}))
    with pytest.raises(GreenroomError, match=r"tokenizer\.json in .* did not match"):
        verify(store, artifact)
    assert not store.list(prefix) and read_manifest(store, f"weights/{artifact.weights_key}")
