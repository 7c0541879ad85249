import pytest
import torch
from torch import nn

from greenroom.evaluation.judging.int8 import Int8Linear, load_as_int8


@pytest.mark.parametrize("vnni", [True, False])
@pytest.mark.parametrize("seed", range(6))
@torch.inference_mode()
def test_a_layer_stays_near_the_original(vnni, seed, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": vnni})
    torch.manual_seed(seed)
    batch, tokens, width, outputs = (int(torch.randint(1, most, ())) for most in (4, 30, 300, 300))
    layer = nn.Linear(width, outputs, bias=seed % 2 == 0)
    inputs = torch.randn(batch, tokens + 1, width) * 10 ** (3 * torch.rand(batch, tokens + 1, 1))
    inputs[0, 0] = 0
    error = (Int8Linear(layer)(inputs) - layer(inputs)).norm(dim=-1)
    assert (error <= 0.02 * layer(inputs).norm(dim=-1)).all()


@torch.inference_mode()
def test_wide_layers_are_converted_over_several_passes(monkeypatch):
    def load():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 256), nn.Linear(256, 3)).half()

    monkeypatch.setattr("greenroom.evaluation.judging.int8._WEIGHTS_IN_A_PASS", 1000)
    model = load_as_int8(load)
    assert [type(layer) for layer in model] == [Int8Linear, Int8Linear, nn.Linear]
    inputs = torch.randn(5, 256)
    torch.testing.assert_close(model(inputs), load().float()(inputs), atol=0.01, rtol=0)
