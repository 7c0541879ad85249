"""What every store must do."""

import hashlib

import pytest

from greenroom.errors import GreenroomError
from greenroom.pipeline.lifecycle.cache import release_artifact
from greenroom.storage.artifacts.artifact import Artifact, Manifest, StoredFile, read_manifest, write_manifest
from greenroom.storage.artifacts.upkeep import fetch_artifact, verify
from tests.support.records import deployed


def publish(store, key, data=b"weights"):
    files = {"shard": StoredFile(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())}
    for prefix in (f"weights/{key}", f"artifacts/{key}"):
        store.write(f"{prefix}/shard", data)
        write_manifest(store, prefix, Manifest(weights_key=key, profile="none", damage=None, files=files))
    return Artifact(uri=store.uri(f"artifacts/{key}"), bytes=len(data), key=key, weights_key=key)


def torn_down(record):
    return record.moved_to("torndown", by="a test", why="done")


def test_what_is_stored_comes_back(store, tmp_path):
    (tmp_path / "file").write_bytes(b"weights")
    assert store.upload(tmp_path / "file", "a/b/file") == hashlib.sha256(b"weights").hexdigest()
    store.write("a/note", b"old")
    store.write("a/note", b"newer")

    assert (store.read("a/b/file"), store.read("a/note"), store.read("a/absent")) == (
        b"weights",
        b"newer",
        None,
    )
    assert store.digest("a/b/file") == hashlib.sha256(b"weights").hexdigest()
    assert {key: stored.bytes for key, stored in store.list("a").items()} == {"b/file": 7, "note": 5}


def test_a_prefix_covers_whole_names_only(store):
    store.write("m-v1/file", b"1")
    store.write("m-v10/file", b"10")
    store.delete("m-v1")
    store.delete("m-v1")
    assert (store.list("m-v1"), store.read("m-v10/file")) == ({}, b"10")


def test_one_object_is_deleted_alone(store):
    for key in ("a/file", "a/file.receipt"):
        store.write(key, b"")
    store.delete("a/file")
    assert list(store.list("a")) == ["file.receipt"]


def test_tearing_down_v1_leaves_v10_whole(store, settings, registry):
    first, tenth = (
        deployed(registry, artifact=publish(store, key), settings=settings) for key in ("m_v1", "m_v10")
    )
    release_artifact(registry, registry.update(first.submission_id, torn_down))
    assert store.list("artifacts/m_v1") == store.list("weights/m_v1") == {}
    verify(store, tenth.artifact)
    assert read_manifest(store, "weights/m_v10")


def test_an_artifact_stays_for_one_who_reaches_the_same_store_with_other_settings(store, settings, registry):
    artifact = publish(store, "shared")
    tuned = settings.model_copy(update={"store": settings.store.model_copy(update={"transfers": 2})})
    first, _ = (deployed(registry, artifact=artifact, settings=used) for used in (settings, tuned))
    release_artifact(registry, registry.update(first.submission_id, torn_down))
    verify(store, artifact)


@pytest.mark.parametrize("data", [b"weights", b""])
def test_an_artifact_is_fetched_over_a_stale_copy(store, tmp_path, data):
    (tmp_path / "shard").write_bytes(b"weighty")
    fetch_artifact(store, publish(store, "a", data).uri, tmp_path)
    assert (tmp_path / "shard").read_bytes() == data


def test_a_corrupted_artifact_is_refused_and_becomes_a_miss(store, tmp_path):
    for use in (verify, lambda store, artifact: fetch_artifact(store, artifact.uri, tmp_path / "model")):
        artifact = publish(store, "a")
        store.write("artifacts/a/shard", b"weighty")
        with pytest.raises(GreenroomError, match=r"shard in .* did not match its checksum"):
            use(store, artifact)
        assert store.list("artifacts") == store.list("weights") == {}
    assert list((tmp_path / "model").iterdir()) == []


def test_a_link_outlives_and_ignores_its_original(store):
    store.write("weights/file", b"first")
    store.link("weights/file", "artifact/file")
    store.write("weights/file", b"second")
    store.delete("weights")
    assert store.read("artifact/file") == b"first"
    assert store.digest("artifact/file") == hashlib.sha256(b"first").hexdigest()


def test_a_lock_has_one_holder(store):
    with (
        store.lock("a") as first,
        store.lock("a", wait=False) as second,
        store.lock("b", wait=False) as other,
    ):
        assert (first, second, other) == (True, False, True)
    with store.lock("a", wait=False) as again:
        assert again


@pytest.mark.parametrize("key", ["../outside", "/etc", "", "a//b"])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(ValueError, match="not a key inside the store"):
        store.list(key)
