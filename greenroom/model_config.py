"""What a model's config.json says, under whichever name its family has for it."""

from collections.abc import Mapping
from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def text_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also takes images describes its language model in a section of its own."""
    return config.get("text_config") or config


def context_length(config: Mapping[str, Any]) -> int | None:
    """The most tokens that the model takes, if its config says."""
    text = text_section(config)
    return next((int(text[key]) for key in _CONTEXT_KEYS if text.get(key)), None)
