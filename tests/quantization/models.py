"""Small random checkpoints of each family. Needs no pytest, so that scripts/gpu can use it."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from greenroom.formats.profiles import quantizing_profiles
from tests.support.tiny_models import make_chat_model, make_tokenizer

CPU = torch.device("cpu")
QUANTIZING_PROFILES = quantizing_profiles()

_ALTERNATING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
FAMILY_SETTINGS = {
    "gemma": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0, "tie_word_embeddings": True, **_ALTERNATING},
    "gemma3": {},
    "gemma3_text": {"head_dim": 16, **_ALTERNATING},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "llama": {"tie_word_embeddings": True},
    "ministral": {"head_dim": 16, **_ALTERNATING},
    "mistral": {"sliding_window": 32},
    "mixtral": {"num_local_experts": 4},
    "olmo2": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def make_family(folder, family="llama", **settings):
    """Sharded, and with weights large enough that each block matters to the output."""
    usual = {"dtype": torch.float32, "shard_size": "150kB", "initializer_range": 0.1}
    if family == "gemma3":
        return _make_gemma3_with_vision(folder)
    return make_chat_model(folder, family, **usual | FAMILY_SETTINGS[family] | settings)


def read_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_tensors(folder, change):
    """Call `change` on each file's dict of tensors, and save the file again."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def file_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _make_gemma3_with_vision(folder):
    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"vocab_size": len(tokenizer), "head_dim": 16, "num_key_value_heads": 2, **_ALTERNATING}
    config = transformers.Gemma3Config(
        text_config=sizes | text | {"initializer_range": 0.1},
        vision_config=sizes | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder, max_shard_size="150kB")
    tokenizer.save_pretrained(folder)
    return folder
