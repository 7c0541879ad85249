"""What a test needs from outside the repository: a skip for users, a failure in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

is_quick_tier = False


def only_with_all():
    if is_quick_tier:
        pytest.skip("runs with --all")


def missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared_data(name):
    only_with_all()
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        missing(f"needs the reference data file ../shared/data/{name}")
    return path


def program(name):
    only_with_all()
    return shutil.which(name) or missing(f"needs the program {name} on PATH")
