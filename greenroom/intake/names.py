"""Tensor names, which differ between a checkpoint and the model in memory, and between versions of transformers."""

import re
from collections.abc import Iterable

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)+|(?<=vision_tower\.)vision_model\.")
_EMBEDDING = re.compile(r"(?:\w+\.)?(?:embed_tokens|wte|word_embeddings|embed_in)\.weight")


def bare(name: str) -> str:
    """The same for every spelling of one tensor's name."""
    return _WRAPPERS.sub("", name).replace("block_sparse_moe.", "mlp.")


def embedding_in(names: Iterable[str]) -> str | None:
    return next((name for name in names if _EMBEDDING.fullmatch(bare(name))), None)


def head_in(names: Iterable[str]) -> str | None:
    return next((name for name in names if bare(name) in ("lm_head.weight", "embed_out.weight")), None)
