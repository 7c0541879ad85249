"""The fast way to run a batch: every request's tokens in one row, so weights are read once a pass."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from greenroom.errors import describe
from greenroom.serving.embedded.attention import SharedCache
from greenroom.serving.embedded.runner import Feed, PlainRunner, Runner

logger = logging.getLogger(__name__)

_IMPLEMENTATION = "greenroom_packed"


@dataclass
class _Pass:
    caches: list[SharedCache]
    lengths: list[int]
    windows: list[int | None]
    layer: int = 0


class PackedRunner:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._windows = _windows(model)
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        model.set_attn_implementation(_IMPLEMENTATION)

    def new_cache(self) -> SharedCache:
        return SharedCache(self._model.device)

    def copy_prefix(self, cache: SharedCache, length: int) -> SharedCache:
        return cache.prefix(length)

    def run(self, batch: Sequence[tuple[Feed, SharedCache]]) -> Sequence[torch.Tensor]:
        tokens: list[int] = []
        wanted: list[range] = []
        for feed, _ in batch:
            tokens += feed.tokens
            wanted.append(range(len(tokens) - feed.rows, len(tokens)))
        positions = torch.cat([cache.begin(feed) for feed, cache in batch])
        packed = _Pass([cache for _, cache in batch], [len(feed.tokens) for feed, _ in batch], self._windows)
        logits: torch.Tensor = self._model(
            input_ids=positions.new_tensor([tokens]),
            position_ids=positions[None],
            logits_to_keep=positions.new_tensor([row for rows in wanted for row in rows]),
            use_cache=False,
            packed=packed,
        ).logits[0]
        if packed.layer != len(self._windows):
            raise NotImplementedError("layers that do not use transformers' attention interface")
        return logits.split_with_sizes([len(rows) for rows in wanted])


def choose_runner(model: PreTrainedModel) -> Runner:
    """The packed runner if a trial shows that the model can take it, and else the plain one."""
    original = model.config._attn_implementation
    try:
        runner = PackedRunner(model)
        with torch.inference_mode():
            runner.run([(Feed([0, 0], position=0), runner.new_cache())])
    except Exception as error:  # Model code that was not written for this fails in its own ways.
        logger.info("This model runs one request a pass, which is slower (%s).", describe(error))
        model.set_attn_implementation(original)
        return PlainRunner(model)
    return runner


def _windows(model: PreTrainedModel) -> list[int | None]:
    """How far back each layer sees. Refuses a model in which one request could reach another."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if not model.is_backend_compatible() or set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError("layers other than standard attention")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        raise NotImplementedError("rotary frequencies that follow the longest sequence in a batch")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed: _Pass,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("attention with a bias, a soft cap or sinks")
    layer, window = packed.layer, packed.windows[packed.layer]
    packed.layer += 1
    if len(packed.caches) == 1:
        output = packed.caches[0].attend(layer, query, key, value, scaling, window)
        return output.transpose(1, 2), None
    parts = (tensor.split_with_sizes(packed.lengths, dim=2) for tensor in (query, key, value))
    outputs = [
        cache.attend(layer, q, k, v, scaling, window).transpose(1, 2)
        for cache, q, k, v in zip(packed.caches, *parts, strict=True)
    ]
    return torch.cat(outputs, dim=1), None
