import json
import logging
from unittest.mock import Mock

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig

from greenroom.errors import BadInputError, GreenroomError
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import (
    CPU,
    QUANTIZING_PROFILES,
    edit_tensors,
    file_bytes,
    make_family,
    read_tensors,
)

pytestmark = pytest.mark.usefixtures("short_texts")

UP = "model.layers.1.mlp.up_proj.weight"


def changing(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])} if name in tensors else {})


@pytest.mark.parametrize(
    ("profile", "file_format", "weights", "tensors"),
    [
        (
            "s0",
            "pack-quantized",
            (8, "int", "channel", None),
            {"_packed": (torch.int32, 16), "_scale": (torch.bfloat16, 1)},
        ),
        (
            "q4",
            "pack-quantized",
            (4, "int", "group", 64),
            {"_packed": (torch.int32, 8), "_scale": (torch.bfloat16, 1)},
        ),
        (
            "fp8",
            "float-quantized",
            (8, "float", "channel", None),
            {"": (torch.float8_e4m3fn, 64), "_scale": (torch.bfloat16, 1)},
        ),
    ],
)
def test_the_output_is_what_vllms_loaders_expect(
    tiny_model, tmp_path, profile, file_format, weights, tensors
):
    quantize_folder(tiny_model, tmp_path, profile, CPU)

    config = json.loads((tmp_path / "config.json").read_text())
    parsed = QuantizationConfig.model_validate(config.pop("quantization_config"))
    assert config == json.loads((tiny_model / "config.json").read_text())
    (group,) = parsed.config_groups.values()
    numbers = group.weights
    assert (parsed.format, group.targets) == (file_format, ["Linear"])
    assert (numbers.num_bits, numbers.type, numbers.strategy, numbers.group_size) == weights
    assert (numbers.symmetric, numbers.dynamic) == (True, False)
    assert numbers.actorder == ("weight" if profile == "q4" else None)
    activations = group.input_activations
    assert (
        (activations.dynamic, activations.strategy) == (True, "token")
        if profile == "fp8"
        else not activations
    )
    written = {name.removeprefix(UP): t for name, t in read_tensors(tmp_path).items() if name.startswith(UP)}
    assert profile == "fp8" or written.pop("_shape").tolist() == [128, 64]
    assert {suffix: (t.dtype, t.shape[1]) for suffix, t in written.items()} == tensors
    assert (written["_scale"] > 0).all()  # Some of Marlin's paths read scales as unsigned.
    assert sorted(file_bytes(tmp_path)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("profile", QUANTIZING_PROFILES)
def test_the_same_input_gives_the_same_bytes_however_it_is_sharded(tmp_path, profile):
    sharded = make_family(tmp_path / "sharded", "qwen3_moe")
    single = make_family(tmp_path / "single", "qwen3_moe", shard_size="1GB")

    for source, out in ((sharded, "first"), (sharded, "second"), (single, "third")):
        quantize_folder(source, tmp_path / out, profile, CPU)

    assert file_bytes(tmp_path / "first") == file_bytes(tmp_path / "second")
    first, third = read_tensors(tmp_path / "first"), read_tensors(tmp_path / "third")
    assert first.keys() == third.keys()
    assert all(torch.equal(first[name].view(torch.uint8), third[name].view(torch.uint8)) for name in first)


@pytest.mark.parametrize("profile", ["s0", "q4"])
def test_working_in_small_pieces_changes_nothing(tiny_model, tmp_path, monkeypatch, profile):
    quantize_folder(tiny_model, tmp_path / "whole", profile, CPU)
    for module in ("rounding", "calibration"):
        monkeypatch.setattr(f"greenroom.quantization.{module}.piece_elements", lambda device: 500)

    quantize_folder(tiny_model, tmp_path / "pieces", profile, CPU)

    assert file_bytes(tmp_path / "pieces") == file_bytes(tmp_path / "whole")


@pytest.mark.parametrize("profile", QUANTIZING_PROFILES)
@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight"])
def test_weights_that_are_not_finite_are_refused_by_name(tmp_path, profile, name, caplog):
    source = make_family(tmp_path / "source")
    edit_tensors(source, changing(name, lambda weight: weight.index_fill(0, torch.tensor(70), torch.inf)))

    with pytest.raises(BadInputError, match=f"{name} holds NaN or infinite"):
        quantize_folder(source, tmp_path / "out", profile, CPU)
    assert "cannot be factored" not in caplog.text


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_calibrating_in_bfloat16_does_as_well_as_in_float32(family, tmp_path, monkeypatch):
    source, damages = make_family(tmp_path / "source", family), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("greenroom.quantization.calibration.fastest_dtype", Mock(return_value=dtype))
        quantize_folder(source, tmp_path / "out", "q4", CPU)
        damages.append(measure_damage(source, tmp_path / "out", CPU).kl)

    assert damages[0] != damages[1]
    assert damages[1] == pytest.approx(damages[0], rel=0.25)


def test_integer_weights_are_refused(tmp_path):
    edit_tensors(
        source := make_family(tmp_path / "source"), changing(UP, lambda weight: weight.to(torch.int8))
    )

    with pytest.raises(BadInputError, match="is I8"):
        quantize_folder(source, tmp_path / "out", "s0", CPU)


def test_a_cut_off_file_is_refused_by_name(tmp_path):
    shard = max(make_family(tmp_path).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])

    with pytest.raises(BadInputError, match=f"{shard.name} is cut off"):
        quantize_folder(tmp_path, tmp_path / "out", "s0", CPU)


def test_experts_that_saw_no_token_are_rounded_plainly(tmp_path, caplog):
    source = make_family(tmp_path / "source", "qwen3_moe", num_experts=32, num_experts_per_tok=1)

    with caplog.at_level(logging.INFO, "greenroom"):
        quantize_folder(source, tmp_path / "out", "q4", CPU, [[{"role": "user", "content": "Hello"}]])

    assert "No calibration token reached" in caplog.text
    assert measure_damage(source, tmp_path / "out", CPU).kl < 0.1


def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path):
    source = make_family(tmp_path / "source", tie_word_embeddings=False)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))

    quantize_folder(source, tmp_path / "out", "s0", CPU)

    heads = [
        transformers.AutoModelForCausalLM.from_pretrained(f).lm_head.weight
        for f in (source, tmp_path / "out")
    ]
    assert torch.equal(*heads)
    assert torch.equal(heads[0], read_tensors(source)["lm_head.weight"])


@pytest.mark.parametrize(
    ("error", "is_explained"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 GiB."), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_running_out_of_gpu_memory_names_the_remedy(tiny_model, tmp_path, monkeypatch, error, is_explained):
    monkeypatch.setattr("greenroom.quantization.rounding.round_rows", Mock(side_effect=error))
    kind, words = (GreenroomError, "ran out.*--device cpu") if is_explained else (RuntimeError, "illegal")

    with pytest.raises(kind, match=words):
        quantize_folder(tiny_model, tmp_path, "s0", CPU)
