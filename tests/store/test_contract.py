"""What every store must do."""

import hashlib

import pytest

from greenroom.store.folder import FolderStore


@pytest.fixture(params=["folder"])
def store(tmp_path):
    return FolderStore(tmp_path / "store")


def test_what_is_stored_comes_back(store, tmp_path):
    (tmp_path / "file").write_bytes(b"weights")
    store.upload(tmp_path / "file", "a/b/file")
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


def test_a_link_outlives_and_ignores_its_original(store):
    store.write("weights/file", b"first")
    store.link("weights/file", "artifact/file")
    store.write("weights/file", b"second")
    store.delete("weights")
    assert store.read("artifact/file") == b"first"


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
