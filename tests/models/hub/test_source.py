import hashlib
import socket

import pytest
from huggingface_hub import constants

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.models.hub.repo import pin

WEIGHTS = bytes(range(256)) * 10


def test_every_file_comes_from_the_pinned_commit_though_the_branch_moves(hub, tmp_path):
    commit = hub.push("hub/moving", {"sub/model.safetensors": WEIGHTS, "README.md": b"hello"})
    source = pin("hub/moving", subfolder="sub")
    hub.push("hub/moving", {"sub/model.safetensors": b"newer"})

    assert (source.commit, list(source.files)) == (commit, ["model.safetensors"])
    assert source.read("model.safetensors", 10, 3) == WEIGHTS[10:13]
    assert source.download("model.safetensors", tmp_path / "out") == hashlib.sha256(WEIGHTS).hexdigest()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_absent_private_and_gated_repos_each_have_their_own_message(hub, monkeypatch):
    hub.push("hub/private", {"a": b"1"}, token="sesame")
    hub.push("hub/gated", {"a": b"1"}, token="sesame", is_gated=True)
    with pytest.raises(BadInputError, match=r"no model hub/absent\. Check the spelling"):
        pin("hub/absent")
    with pytest.raises(BadInputError, match="if it is private, set HF_TOKEN"):
        pin("hub/private")
    with pytest.raises(BadInputError, match="is gated"):
        pin("hub/gated").read_whole("a")
    with pytest.raises(BadInputError, match="no branch, tag or commit 'dev'"):
        pin("hub/gated", "dev")
    monkeypatch.setenv("HF_TOKEN", "sesame")
    assert pin("hub/private").read_whole("a") == pin("hub/gated").read_whole("a") == b"1"


def test_an_outage_is_transient_and_carries_retry_after(hub, tmp_path):
    hub.push("hub/busy", {"model.safetensors": WEIGHTS})
    hub.fail("/api/models/hub/busy", 429, headers={"Retry-After": "7"})
    with pytest.raises(TransientError, match="answered 429") as outage:
        pin("hub/busy")
    assert outage.value.retry_after == 7

    hub.fail("hub/busy/resolve", 504, only_downloads=True)
    with pytest.raises(TransientError, match=r"answered 504 for model\.safetensors"):
        pin("hub/busy").download("model.safetensors", tmp_path)


def test_a_hub_that_cannot_be_reached_is_an_outage(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(TransientError, match="Check the network"):
            pin("hub/any")


def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.push("hub/damaged", {"model.safetensors": WEIGHTS})
    hub.fail("hub/damaged/resolve", corrupt=True, only_downloads=True)
    with pytest.raises(TransientError, match="damaged"):
        pin("hub/damaged").download("model.safetensors", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_folders_links_are_followed_and_a_change_during_the_run_is_noticed(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "blob").write_bytes(WEIGHTS)
    (tmp_path / "model" / "model.safetensors").symlink_to(tmp_path / "blob")
    source = pin(str(tmp_path / "model"))
    source.download("model.safetensors", tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == WEIGHTS

    (tmp_path / "blob").write_bytes(b"saved again")
    with pytest.raises(GreenroomError, match="changed during the run"):
        source.download("model.safetensors", tmp_path / "out")
