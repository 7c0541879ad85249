"""What we know of model families: which tensors are projections, and which of them share an input."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Keyed by `model_type`. Each has a test that takes it through transformers and back.
FAMILIES = (
    "gemma", "gemma2", "gemma3", "gemma3_text", "granite", "llama", "ministral", "mistral", "mixtral",
    "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip

# Their projections store the matrix the other way round.
CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")

# Linear modules that stay as they are, in compressed-tensors' notation.
UNQUANTIZED = ("lm_head", r"re:.*\.lm_head$", r"re:.*\.gate$", "re:.*vision_tower.*")

# Each projection, and the name of the input that it reads.
_INPUTS = {
    "q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "qkv_proj": "qkv", "o_proj": "o",
    "gate_proj": "up", "up_proj": "up", "gate_up_proj": "up", "down_proj": "down",
    "w1": "up", "w3": "up", "w2": "down",
}  # fmt: skip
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
    if config.get("model_type") == "gemma3":
        return {"model_type": "gemma3_text", **(config.get("text_config") or {})}
    return config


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


def is_router(name: str) -> bool:
    return name.endswith(".gate.weight")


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
