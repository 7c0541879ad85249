"""Greenroom as others install it: from a wheel, and from git."""

import subprocess
import sys

import pytest

from tests.support.platform import Platform
from tests.support.requirements import ROOT, missing, program


def install(source, folder):
    """Greenroom alone. Its dependencies are those of the tests."""
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """Built from the source distribution, as `python -m build` does."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return install(next(folder.glob("*.whl")), folder / "site")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    program("git")
    if not (ROOT / ".git").exists():
        missing("needs a git checkout")
    return install(f"git+{ROOT.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_it_installs_one_name_and_runs_a_submission_outside_the_checkout(
    origin, request, tmp_path, tiny_model, tiny_reward_model, tiny_judge
):
    site = request.getfixturevalue(origin)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"greenroom", "bin"}
    assert (site / "greenroom" / "prefect.yaml").exists()

    platform = Platform(tmp_path, [site / "bin" / "greenroom"], PYTHONPATH=str(site))
    where = [sys.executable, "-c", "import greenroom; print(greenroom.__file__)"]
    assert subprocess.check_output(where, env=platform.environment, cwd=tmp_path, text=True).startswith(
        str(site)
    )
    try:
        with platform.one_server():
            platform.configure_small(tiny_judge)
            settings = [
                "--set",
                f"reward_model={tiny_reward_model}",
                "--set",
                "generation_params.max_output_tokens=8",
            ]
            assert platform.json("submit", tiny_model, *settings)["verdict"] == "ship"
    finally:
        platform.close()
