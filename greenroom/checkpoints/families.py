"""What we know of model families: which tensors are projections, and which of them share an input."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from greenroom.checkpoints.headers import StoredTensor, TensorSpec

_Spec = TypeVar("_Spec", bound=TensorSpec)

# Each `model_type`, and its architecture. Each has a test that takes it through transformers and back.
FAMILIES = {
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "glm": "GlmForCausalLM",
    "glm4": "Glm4ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "granite": "GraniteForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "mixtral": "MixtralForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
# Those that also read images, and the family of the language model inside, unless its own section says.
_TEXT_FAMILIES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}

# Their projections store the matrix the other way round.
CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")

# Linear modules that stay as they are, in compressed-tensors' notation: in every family, and in some.
_UNQUANTIZED = ("lm_head", r"re:.*\.lm_head$", r"re:.*\.gate$", "re:.*vision_tower.*")
_ALSO_UNQUANTIZED = {
    "glm4_moe": (r"re:.*\.eh_proj$", r"re:.*\.shared_head\.head$"),
    "mistral3": ("re:.*multi_modal_projector.*",),
    "qwen3_5": (r"re:.*\.in_proj_[ab]$", r"re:.*\.shared_expert_gate$", r"re:.*visual\..*", r"re:.*mtp\..*"),
}
# Within a block: routers, the gates and the convolution of linear attention, and the ends of a draft block.
_COPIED = re.compile(
    r".*\.(?:gate|shared_expert_gate|in_proj_[ab]|conv1d|embed_tokens|eh_proj|shared_head\.head)\.weight"
)

# Each projection, and the name of the input that it reads.
_INPUTS = {
    "q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "qkv_proj": "qkv", "o_proj": "o",
    "in_proj_qkv": "qkv", "in_proj_z": "qkv", "out_proj": "o",
    "gate_proj": "up", "up_proj": "up", "gate_up_proj": "up", "down_proj": "down",
    "w1": "up", "w3": "up", "w2": "down",
}  # fmt: skip
# A tensor that holds all of a block's experts, and the projections of one expert in it.
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SPLITS_EXPERTS = ("glm4_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
# Their blocks end by adding down_proj's output to the hidden state: no norm, multiplier or router comes between.
_END_IN_DOWN_PROJ = (
    "gemma", "glm", "llama", "ministral", "ministral3", "mistral", "phi3", "qwen2", "qwen3", "qwen3_5_text",
    "smollm3",
)  # fmt: skip
_MAX_EXPERTS = 4096
_DECODER = r"(?:model\.|language_model\.model\.|model\.language_model\.|)"
_IN_BLOCK = re.compile(_DECODER + r"layers\.(\d+)\.(.+)")
_EMBEDDING = re.compile(_DECODER + r"embed_tokens\.weight")
_FINAL_NORM = re.compile(_DECODER + r"norm\.weight")
_HEAD = re.compile(r"(?:language_model\.)?lm_head\.weight")
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)+|(?<=vision_tower\.)vision_model\.")
# Of any family, and not only of those that the quantizer knows.
_ANY_EMBEDDING = re.compile(r"(?:\w+\.)?(?:embed_tokens|wte|word_embeddings|embed_in)\.weight")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's own config, where the model also reads images."""
    if family := _TEXT_FAMILIES.get(str(config.get("model_type"))):
        section = config.get("text_config")
        return {"model_type": family, **(section if isinstance(section, Mapping) else {})}
    return config


def ends_in_down_proj(config: Mapping[str, Any]) -> bool:
    return text_config(config).get("model_type") in _END_IN_DOWN_PROJ


def unquantized_modules(family: str) -> list[str]:
    own = (patterns for start, patterns in _ALSO_UNQUANTIZED.items() if family.startswith(start))
    return [*_UNQUANTIZED, *next(own, ())]


def with_single_experts(family: object, specs: Iterable[_Spec]) -> Iterator[_Spec]:
    """compressed-tensors holds experts one by one. Each one's matrix is a run of a fused tensor's bytes."""
    for spec in specs:
        block, _, fused = spec.name.rpartition(".experts.")
        parts = _FUSED_EXPERTS.get(fused) if family in _SPLITS_EXPERTS and len(spec.shape) == 3 else None
        if not parts or spec.shape[1] % len(parts) or spec.rows > _MAX_EXPERTS:
            yield spec
            continue
        for place in range(spec.rows * len(parts)):
            name = f"{block}.experts.{place // len(parts)}.{parts[place % len(parts)]}.weight"
            one = replace(spec, name=name, shape=(spec.shape[1] // len(parts), spec.shape[2]))
            yield (
                replace(one, offset=one.offset + place * one.nbytes) if isinstance(one, StoredTensor) else one
            )


def block_of(name: str) -> int | None:
    match = _IN_BLOCK.fullmatch(name)
    return int(match[1]) if match else None


def name_in_block(name: str) -> str:
    """What transformers calls this tensor within its block."""
    return _IN_BLOCK.sub(r"\2", name).replace("block_sparse_moe.", "mlp.")


def input_of(name: str) -> str | None:
    """A key that is equal for projections which read the same input; None for any other tensor."""
    if block_of(name) is None or not name.endswith(".weight"):
        return None
    parent, _, projection = name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_INPUTS[projection]}" if projection in _INPUTS else None


def is_projection(name: str) -> bool:
    return input_of(name) is not None


def is_copied(name: str) -> bool:
    """Whether it is one of a block's matrices that are never quantized."""
    return bool(_COPIED.fullmatch(name))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def is_final_norm(name: str) -> bool:
    return bool(_FINAL_NORM.fullmatch(name))


def canonical_name(name: str) -> str:
    """A tensor's name differs between a checkpoint and the model in memory, and between versions of transformers."""
    return _WRAPPERS.sub("", name).replace("block_sparse_moe.", "mlp.")


def embedding_in(names: Iterable[str]) -> str | None:
    return next((name for name in names if _ANY_EMBEDDING.fullmatch(canonical_name(name))), None)


def head_in(names: Iterable[str]) -> str | None:
    heads = ("lm_head.weight", "embed_out.weight")
    return next((name for name in names if canonical_name(name) in heads), None)
