"""How down_proj takes back the drift of the rounded weights before it."""

import pytest
import torch

from greenroom.checkpoints import families
from greenroom.checkpoints.tensors import Checkpoint
from greenroom.quantization import calibration
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.chats import calibration_tokens
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import CPU, FAMILY_SETTINGS, make_family

pytestmark = pytest.mark.usefixtures("short_texts")


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(calibration, "fastest_dtype", lambda device: torch.float32)


def names_in(source, block):
    return [name for name in Checkpoint.whole(source).tensors if families.block_of(name) == block]


def last_states(folder, source):
    """Of the calibration text, with the weights in `folder`."""
    model = BlockwiseModel(Checkpoint.whole(folder), calibration_tokens(source), CPU)
    model.embed()
    for number in range(2):
        with model.block(number, names_in(source, number)):
            for sequence in range(len(model.hidden)):
                model.advance(number, sequence)
    return torch.cat(model.hidden, dim=1)


def test_the_last_hidden_states_drift_less(tmp_path, monkeypatch):
    source = make_family(tmp_path / "source")
    quantize_folder(source, tmp_path / "with", "q4", CPU)
    monkeypatch.setattr(families, "ends_in_down_proj", lambda config: False)
    quantize_folder(source, tmp_path / "without", "q4", CPU)

    original, corrected, plain = (last_states(tmp_path / n, source) for n in ("source", "with", "without"))

    assert (corrected - original).square().sum() < 0.85 * (plain - original).square().sum()


@pytest.mark.parametrize("tokens_kept", [0, 100_000])
def test_the_quantized_pass_is_that_of_the_written_weights(tmp_path, monkeypatch, tokens_kept):
    calibrators, take = [], calibration.Calibrator.take
    monkeypatch.setattr(calibration, "_TOKENS_KEPT", tokens_kept)
    monkeypatch.setattr(
        calibration.Calibrator, "take", lambda self, *rest: (calibrators.append(self), take(self, *rest))
    )

    quantize_folder(source := make_family(tmp_path / "source"), tmp_path / "out", "q4", CPU)

    for model, folder in zip(calibrators[0].models, (source, tmp_path / "out"), strict=True):
        torch.testing.assert_close(
            torch.cat(model.hidden, dim=1), last_states(folder, source), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "family", [f for f in FAMILY_SETTINGS if families.ends_in_down_proj({"model_type": f})]
)
def test_a_listed_family_adds_down_projs_output_to_the_hidden_state(family, tmp_path):
    checkpoint = Checkpoint.whole(make_family(tmp_path, family))
    model = BlockwiseModel(checkpoint, [[5, 6, 7]], CPU)
    model.embed()
    shifted = model.twin()

    with model.block(0, names_in(tmp_path, 0)) as block:
        model.advance(0, 0)
        block.mlp.down_proj.register_forward_hook(lambda _module, _inputs, output: output + 1)
        shifted.advance(0, 0)

    torch.testing.assert_close(shifted.hidden[0], model.hidden[0] + 1)
