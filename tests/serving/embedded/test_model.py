import pytest
import torch
from safetensors.torch import load_file

from greenroom.serving.embedded.model import load_model
from tests.support.tiny_models import make_chat_model


@pytest.mark.usefixtures("in_bfloat16")
def test_a_large_model_in_pytorchs_own_format_is_not_widened(tmp_path):
    stored = make_chat_model(tmp_path) / "model.safetensors"
    torch.save(load_file(stored), tmp_path / "pytorch_model.bin")
    stored.unlink()
    assert load_model(tmp_path, torch.device("cpu")).dtype == torch.bfloat16
