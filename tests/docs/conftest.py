import subprocess
import sys

import pytest

from tests.support.requirements import ROOT


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Greenroom alone, into a folder of its own. Its dependencies are those of the tests."""

    def installed(source):
        site = tmp_path_factory.mktemp("site")
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
        return site

    return installed


@pytest.fixture(scope="session")
def from_wheel(install, tmp_path_factory):
    """Built from the source distribution, as `python -m build` does."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return install(next(folder.glob("*.whl")))
