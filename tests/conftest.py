import atexit
import json
import os
import shutil
import tempfile

import pytest

from tests.support import requirements
from tests.support.hub import StandInHub

pytest_plugins = ["tests.support.seaweed", "tests.support.postgres", "tests.support.cluster.fixtures"]

# Prefect and boto3 read these at import, so they are set before any test module loads.
_SANDBOX = tempfile.mkdtemp(prefix="greenroom-tests-")
atexit.register(shutil.rmtree, _SANDBOX, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "GREENROOM_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    GREENROOM_HOME=f"{_SANDBOX}/home",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    KUBECONFIG=f"{_SANDBOX}/kubeconfig",
    PREFECT_HOME=f"{_SANDBOX}/prefect",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, and torch's threads spin while they wait for one.
    os.environ["OMP_NUM_THREADS"] = "1"

# These run whole pipelines. They go first, the longest before the others, so that the workers end together.
_FIRST = ("test_with_a_worker", "test_whole_flow", "test_real_model", "tests/flows/", "test_examples")
# What the quick tier leaves out. It also skips a test when that asks for a program or for `../shared`.
_MARKS_OF_ALL = ("slow", "real_model", "gpu")
_FIXTURES_OF_ALL = {"seaweed", "postgres", "running_cluster", "golden"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the servers, the browser, real models and kills")


def pytest_configure(config):
    requirements.is_quick_tier = not config.getoption("--all")


def pytest_collection_modifyitems(config, items):
    def needs_all(item):
        return any(map(item.get_closest_marker, _MARKS_OF_ALL)) or _FIXTURES_OF_ALL & set(item.fixturenames)

    if requirements.is_quick_tier:
        config.hook.pytest_deselected(items=[item for item in items if needs_all(item)])
        items[:] = [item for item in items if not needs_all(item)]
    items.sort(
        key=lambda item: next((n for n, part in enumerate(_FIRST) if part in item.nodeid), len(_FIRST))
    )


def pytest_terminal_summary(terminalreporter):
    if requirements.is_quick_tier:
        terminalreporter.write_line("This was the quick tier. Add --all for the other tests.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def golden():
    return json.loads(requirements.shared_data("golden.json").read_text())


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_models import make_chat_model

    return make_chat_model(tmp_path_factory.mktemp("models") / "tiny-chat")


@pytest.fixture(scope="session")
def tiny_reward_model(tmp_path_factory):
    from tests.support.tiny_models import make_classifier

    return make_classifier(tmp_path_factory.mktemp("models") / "tiny-reward")


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    from tests.support.tiny_models import make_lenient_judge

    return make_lenient_judge(tmp_path_factory.mktemp("models") / "tiny-judge")


@pytest.fixture(scope="session")
def hub_server():
    with StandInHub() as server:
        yield server


@pytest.fixture
def hub(hub_server, monkeypatch, tmp_path):
    """The stand-in Hub, with this process's Hub client pointed at it."""
    from huggingface_hub import constants

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub_server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub_server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield hub_server
    hub_server.heal()


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def registry(home):
    from greenroom.storage.registry.registry import Registry

    return Registry.open()
