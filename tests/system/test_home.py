import stat

import pytest

from greenroom.storage.registry.registry import Registry
from greenroom.system.home import make_folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_home_is_private_and_an_old_one_is_made_so_by_any_command(home):
    Registry.open()
    assert mode(home) == 0o700
    home.chmod(0o755)
    Registry.open(create=False)
    assert mode(home) == 0o700


@pytest.mark.parametrize("is_there", [False, True])
def test_a_home_that_is_for_all_stays_so_and_our_folders_in_it_are_private(home, is_there):
    (home / "prefect" if is_there else home).mkdir(parents=True)
    home.chmod(0o1777)
    make_folder(home / "prefect" / "ui")
    assert (mode(home), mode(home / "prefect")) == (0o1777, 0o700)


def test_a_folder_elsewhere_is_left_as_it_is(home, tmp_path):
    (shared := tmp_path / "store").mkdir()
    shared.chmod(0o775)
    assert (mode(make_folder(shared)), home.exists()) == (0o775, False)
