import pytest
import torch

from tests.serving.running import make_artifact, running_service


@pytest.fixture(scope="session")
def artifact(tiny_model, tmp_path_factory):
    """The tiny chat model, quantized and stored with its tokenizer."""
    return make_artifact(tiny_model, tmp_path_factory.mktemp("artifact"))


@pytest.fixture(scope="session")
def service(artifact, tiny_reward_model, tmp_path_factory):
    """A client of one service process, started as the local target starts it."""
    spec = {"model_path": str(artifact), "reward_model": str(tiny_reward_model), "max_requests": 4}
    with running_service(tmp_path_factory.mktemp("service"), **spec) as running:
        yield running.wait_until_ready()


@pytest.fixture
def in_bfloat16(monkeypatch):
    """Every model counts as large, and the CPU as having native bfloat16."""
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr("greenroom.serving.embedded.model._SMALL_MODEL_BYTES", 0)
