"""Each family goes through the quantizer, and back into plain transformers."""

import pytest
import torch
import transformers

from greenroom.quantization.chats import damage_tokens
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from tests.support.tiny_models import make_chat_model

CPU = torch.device("cpu")
SETTINGS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 32},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 32,
        "final_logit_softcapping": 2.0,
        "tie_word_embeddings": True,
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def damage_by_transformers(original, quantized):
    sequences = damage_tokens(original)
    log_probabilities = []
    for folder in (original, quantized):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        with torch.no_grad():
            logits = torch.cat([model(torch.tensor([sequence])).logits[0] for sequence in sequences])
        log_probabilities.append(logits.double().log_softmax(-1))
    p, q = log_probabilities
    return (p.exp() * (p - q)).sum(-1).mean().item(), (p.argmax(-1) == q.argmax(-1)).float().mean().item()


@pytest.mark.parametrize("profile", ["s0", "q4", "fp8"])
@pytest.mark.parametrize("family", SETTINGS)
def test_transformers_loads_the_output_and_finds_the_damage_that_we_report(family, profile, tmp_path):
    settings = {"dtype": torch.float32, "shard_size": "150kB", "initializer_range": 0.1} | SETTINGS[family]
    source = make_chat_model(tmp_path / "source", family, **settings)

    quantize_folder(source, tmp_path / "out", profile, CPU)

    damage = measure_damage(source, tmp_path / "out", CPU)
    kl, agreement = damage_by_transformers(source, tmp_path / "out")
    assert 0 < kl < {"s0": 0.005, "q4": 0.2, "fp8": 0.05}[profile]
    # Rounded activations turn the last bit of a sum into other codes, so fp8 agrees only on average.
    assert damage.kl == pytest.approx(kl, rel=0.15 if profile == "fp8" else 0.01)
    assert damage.top1_agreement == pytest.approx(agreement, abs=0.04 if profile == "fp8" else 0.005)
