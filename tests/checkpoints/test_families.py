"""Each family goes through the quantizer, and back into plain transformers."""

import functools
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from greenroom.checkpoints.architectures import auto_class
from greenroom.checkpoints.families import FAMILIES
from greenroom.quantization.chats import DamageText, damage_tokens
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from greenroom.serving.embedded.model import load_model
from greenroom.serving.embedded.runner import BatchInput, choose_runner
from tests.quantization.models import CPU, QUANTIZING_PROFILES, WRAPPERS, make_family, read_tensors

pytestmark = pytest.mark.usefixtures("short_texts")

MOST_KL = {"s0": 0.005, "q4": 0.2, "fp8": 0.05}


@pytest.fixture(scope="module", params=FAMILIES)
def source(request, tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("source"), request.param)


@functools.cache
def chats_of(folder):
    return damage_tokens(folder, DamageText.built_in().chats)


@functools.cache
def log_probabilities(folder, original):
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    model, loading = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        logits = [model(torch.tensor([chat.tokens])).logits[0] for chat in chats_of(original)]
    return [each.double().log_softmax(-1) for each in logits]


def damage_by_transformers(original, quantized):
    def counted(folder):
        both = zip(log_probabilities(folder, original), chats_of(original), strict=True)
        return torch.cat([each[-chat.counted :] for each, chat in both])

    p, q = counted(original), counted(quantized)
    return (p.exp() * (p - q)).sum(-1).mean().item(), (p.argmax(-1) == q.argmax(-1)).float().mean().item()


@pytest.mark.parametrize("profile", QUANTIZING_PROFILES)
def test_transformers_loads_the_output_and_finds_the_damage_that_we_report(source, profile, tmp_path):
    quantize_folder(source, tmp_path / "out", profile, CPU)

    damage = measure_damage(source, tmp_path / "out", CPU)
    kl, agreement = damage_by_transformers(source, tmp_path / "out")
    assert 0 < kl < MOST_KL[profile]
    # Rounded activations turn the last bit of a sum into other codes and experts, so fp8 agrees only roughly.
    assert damage.kl == pytest.approx(kl, rel=0.25 if profile == "fp8" else 0.01)
    assert damage.top1_agreement == pytest.approx(agreement, abs=0.07 if profile == "fp8" else 0.005)


@pytest.mark.parametrize("family", ["glm4", "glm4_moe", "mistral3", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("profile", ["s0", "q4"])
def test_the_embedded_engine_continues_a_prompt_as_transformers_does(family, profile, tmp_path):
    source = make_family(tmp_path / "source", family)
    quantize_folder(source, tmp_path / "out", profile, CPU)
    tokens = chats_of(source)[0].tokens[:20]

    with torch.inference_mode():
        runner = choose_runner(load_model(tmp_path / "out", CPU, exact=True))
        runner.run([(BatchInput(tokens[:-1], position=0), cache := runner.new_cache())])
        (found,) = runner.run([(BatchInput(tokens[-1:] * 2, position=19, candidates=[0, 1]), cache)])

    expected = log_probabilities(tmp_path / "out", source)[0][19].expand(2, -1)
    torch.testing.assert_close(found.double().log_softmax(-1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_config_ignores_just_the_layers_that_are_copied_in_the_whole_model_that_vllm_builds(
    family, tmp_path
):
    quantize_folder(make_family(tmp_path / "source", family), tmp_path / "out", "s0", CPU)

    loader = transformers.AutoModelForImageTextToText
    assert not any(loader.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_fused_experts_give_the_artifact_that_single_ones_give(family, tmp_path):
    single = make_family(tmp_path / "single", family)
    fused = shutil.copytree(single, tmp_path / "fused", ignore=shutil.ignore_patterns("model*"))
    state = transformers.AutoModelForCausalLM.from_pretrained(single).state_dict()
    save_file(state, fused / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in state.keys() - read_tensors(single).keys()

    for source in (single, fused):
        quantize_folder(source, source / "out", "q4", CPU)

    torch.testing.assert_close(read_tensors(fused / "out"), read_tensors(single / "out"), atol=0, rtol=0)
    assert measure_damage(fused, fused / "out", CPU) == measure_damage(single, single / "out", CPU)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_are_quantized_and_routers_are_not(family, tmp_path):
    source = make_family(tmp_path / "source", family)

    quantize_folder(source, tmp_path / "out", "s0", CPU)

    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    routers = [name for name in before if name.endswith(".gate.weight")]
    experts = [name for name in before if ".experts." in name]
    assert (len(routers), len(experts)) == (2, 24)
    assert all(torch.equal(after[name], before[name]) for name in routers)
    assert all(after[f"{name}_scale"].shape == (len(before[name]), 1) for name in experts)
