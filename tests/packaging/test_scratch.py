import pytest

from greenroom.errors import GreenroomError
from greenroom.packaging.scratch import scratch_folder
from greenroom.settings.target import TargetSettings


@pytest.mark.parametrize(("most", "room"), [(500, 500), (5000, 1000)])
def test_the_room_is_what_is_wanted_within_the_budget(home, tmp_path, most, room):
    with scratch_folder(
        "me", 100, most, TargetSettings(shared_memory=str(tmp_path), shared_memory_gb=1e-6)
    ) as scratch:
        assert (scratch.room, scratch.source.parents[1]) == (room, tmp_path)
        (scratch.built / "shard").touch()
    assert not scratch.built.parent.exists()


def test_a_machine_without_shared_memory_works_on_disk(home, tmp_path, caplog):
    with scratch_folder("me", 100, 500, TargetSettings(shared_memory=str(tmp_path / "absent"))) as scratch:
        assert (scratch.room, scratch.source.parents[2]) == (500, home)
    assert "absent has room for 0 B" in caplog.text


def test_no_room_anywhere_is_an_error_before_any_download(home):
    with (
        pytest.raises(GreenroomError, match="Make room in either"),
        scratch_folder("me", 10**18, 10**18, TargetSettings()),
    ):
        pass
