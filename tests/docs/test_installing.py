"""Greenroom as others install it: from a wheel, and from git. test_examples.py runs the manual on the wheel."""

import subprocess
import sys

import pytest

from tests.support.requirements import ROOT, missing, program

pytestmark = pytest.mark.slow

SOURCE = ("greenroom", "flows", "blocks", "prefect.yaml")


def git(*arguments):
    if not (ROOT / ".git").exists():
        missing("needs a git checkout")
    return subprocess.check_output([program("git"), *arguments, "--", *SOURCE], cwd=ROOT, text=True).split()


def assert_is_whole(site, source_files):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"greenroom", "bin"}
    files = [path for path in (site / "greenroom").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {str(path.relative_to(site / "greenroom")) for path in files} == {
        name.removeprefix("greenroom/") for name in source_files if not (ROOT / name).is_symlink()
    }
    where = [sys.executable, "-c", "import greenroom; print(greenroom.__file__)"]
    outside = {"cwd": site.parent, "env": {"PYTHONPATH": str(site)}, "text": True}
    assert subprocess.check_output(where, **outside).startswith(str(site))
    assert "submit" in subprocess.check_output([site / "bin" / "greenroom", "--help"], **outside)


def test_the_wheel_has_every_file_under_one_name(from_wheel):
    listed = git("ls-files", "--cached", "--others", "--exclude-standard")
    assert_is_whole(from_wheel, [name for name in listed if (ROOT / name).exists()])


def test_so_has_an_installation_from_git(install):
    committed = git("ls-tree", "-r", "--name-only", "HEAD")
    assert_is_whole(install(f"git+{ROOT.as_uri()}"), committed)
