"""What a model's config.json says, under whichever name its family has for it."""

import math
from collections.abc import Mapping
from typing import Any

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
    "model_max_length",
)


def text_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also takes images describes its language model in a section of its own."""
    section = config.get("text_config")
    return section if section and isinstance(section, Mapping) else config


def context_length(config: Mapping[str, Any]) -> int | None:
    """The most tokens that the model takes, if its config says."""
    values = map(text_section(config).get, _CONTEXT_KEYS)
    return next((int(n) for n in values if isinstance(n, int | float) and 1 <= n < math.inf), None)
