import subprocess
import sys

import pytest

from greenroom.formats.profiles import ProfileSpec
from greenroom.quantization import plan

pytestmark = pytest.mark.usefixtures("short_texts")

LLAMA = {"model_type": "llama", "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj.weight"
SHAPES = {
    "model.embed_tokens.weight": (10, 128),
    "model.layers.0.mlp.up_proj.weight": (256, 128),
    DOWN: (128, 256),
}


@pytest.mark.parametrize(
    ("config", "shapes", "profile", "reason"),
    [
        ({"model_type": "gpt2"}, SHAPES, "s0", "Conv1D"),
        ({"model_type": "mamba"}, SHAPES, "fp8", "its family, mamba, is not one"),
        (LLAMA | {"quantization_config": {"bits": 4}}, SHAPES, "s0", "already quantized"),
        (LLAMA, SHAPES | {"model.layers.0.mlp.experts.down_proj": (4, 8, 8)}, "s0", "experts.down_proj"),
        (LLAMA, SHAPES | {"model.layers.0.mlp.up_proj.lora_A.weight": (4, 8)}, "s0", "lora_A"),
        (LLAMA, {f"_orig_mod.{name}": shape for name, shape in SHAPES.items()}, "s0", "no tensor is named"),
        (LLAMA, {DOWN: (128, 256)}, "s0", "embedding"),
        (LLAMA, SHAPES | {DOWN: (128, 80)}, "q4", "80 columns, which is not a multiple of 32"),
        (LLAMA, SHAPES | {DOWN: (128, 82)}, "s0", "82 columns, which is not a multiple of 4"),
        (LLAMA | {"num_hidden_layers": 10**12}, SHAPES, "s0", "describes a block 1"),
    ],
)
def test_refusals_name_the_cause(config, shapes, profile, reason):
    (refusal,) = plan.refusals(config, shapes, profile)

    assert reason in refusal
    assert plan.refusals(config, shapes, "none") == []


@pytest.mark.parametrize(("columns", "group_size"), [(256, 128), (576, 64), (96, 32)])
def test_one_group_size_suits_every_layer(columns, group_size):
    shapes = SHAPES | {DOWN: (128, columns)}

    assert plan.refusals(LLAMA, shapes, "q4") == []
    assert plan.choose_scheme(shapes, "q4").group_size == group_size


@pytest.mark.parametrize(
    "columns", [{"bits": 4}, {"bits": 6}, {"bits": 8, "calibrated": True}, {"bits": 8, "group_sizes": (32,)}]
)
def test_a_profile_that_the_quantizer_cannot_write_is_refused(columns):
    with pytest.raises(ValueError, match="The quantizer rounds"):
        ProfileSpec("new", **columns)


def test_a_profile_without_a_damage_bound_is_refused():
    with pytest.raises(ValueError, match="needs a bound"):
        ProfileSpec("new", bits=8)


def test_planning_needs_no_torch():
    check = "import sys, greenroom.quantization.plan, greenroom.quantization.layout; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
