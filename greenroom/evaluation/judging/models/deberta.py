"""Sparing DeBERTa work whose result it never uses.

Each of its layers projects all 512 relative positions, and multiplies every token by all of them. A text
of 30 tokens then picks 59. Giving a layer only the positions that can occur changes no result.
"""

from typing import Any

from torch import nn


def skip_distant_positions(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ == "DisentangledSelfAttention" and hasattr(module, "pos_ebd_size"):
            module.register_forward_pre_hook(_keep_near_positions, with_kwargs=True)


def _keep_near_positions(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Row `middle + d` is for the distance d, and buckets only ever shorten a distance.
    positions = kwargs["rel_embeddings"]
    middle = len(positions) // 2
    attention.pos_ebd_size = reach = min(middle, args[0].shape[1])
    return args, kwargs | {"rel_embeddings": positions[middle - reach : middle + reach]}
