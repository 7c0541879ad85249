"""One forward pass for a batch: packed into one row where the model allows, so that weights are read once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from greenroom.errors import describe

logger = logging.getLogger(__name__)

_IMPLEMENTATION = "greenroom_packed"
_PROMPT = -1
_SPARE_TOKENS = 256
# No token sees one stored after it, so a prompt that is read in blocks skips nearly half of the products.
_QUERIES_AT_A_TIME = 128


@dataclass(frozen=True)
class BatchInput:
    """One request's share of a pass: a stretch of its prompt, or a token for each live candidate."""

    tokens: Sequence[int]
    # Of the first token in a stretch of prompt; of every token otherwise.
    position: int
    # Whose each token is. None for the prompt, which all candidates share.
    candidates: Sequence[int] | None = None
    # Of a stretch of prompt: how many of its last tokens need their logits.
    logits_to_keep: int = 1

    @property
    def rows(self) -> int:
        return self.logits_to_keep if self.candidates is None else len(self.candidates)


class Runner(Protocol):
    def new_cache(self) -> Any:
        """Where one request's keys and values are kept between passes."""

    def copy_prefix(self, cache: Any, length: int) -> Any | None:
        """A new cache that has read the first `length` tokens of this one's prompt, if that can be done."""

    def run(self, batch: Sequence[tuple[BatchInput, Any]]) -> Sequence[torch.Tensor]:
        """For each input and its cache, the next logits, in `inputs.rows` rows."""


def choose_runner(model: PreTrainedModel) -> Runner:
    """The packed runner if a trial shows that the model can take it, and else the plain one."""
    original = model.config._attn_implementation
    try:
        runner = PackedRunner(model)
        with torch.inference_mode():
            runner.run([(BatchInput([0, 0], position=0), runner.new_cache())])
    except Exception as error:  # Model code that was not written for this fails in its own ways.
        logger.info("This model runs one request a pass, which is slower (%s).", describe(error))
        model.set_attn_implementation(original)
        return PlainRunner(model)
    return runner


@dataclass
class _OwnCache:
    state: Any = None
    candidates: list[int] = field(default_factory=list)


class PlainRunner:
    """A pass for each request, on the model's own attention and cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def new_cache(self) -> _OwnCache:
        return _OwnCache()

    def copy_prefix(self, cache: _OwnCache, length: int) -> None:
        """A recurrent state, or a sliding window, has forgotten what an earlier token saw."""

    def run(self, batch: Sequence[tuple[BatchInput, _OwnCache]]) -> Sequence[torch.Tensor]:
        return [self._run_one(inputs, cache) for inputs, cache in batch]

    def _run_one(self, inputs: BatchInput, cache: _OwnCache) -> torch.Tensor:
        tokens = torch.tensor([inputs.tokens], device=self._model.device)
        if inputs.candidates is not None:
            tokens = tokens.T
            if list(inputs.candidates) != cache.candidates:
                rows = [cache.candidates.index(c) if cache.candidates else 0 for c in inputs.candidates]
                cache.state.reorder_cache(tokens.new_tensor(rows))
                cache.candidates = list(inputs.candidates)
        output = self._model(
            input_ids=tokens, cache=cache.state, use_cache=True, logits_to_keep=inputs.logits_to_keep
        )
        cache.state = output.cache
        logits: torch.Tensor = output.logits[:, -inputs.logits_to_keep :].flatten(0, 1)
        return logits


class SharedCache:
    """One request's keys and values: the prompt comes first, then each step's token of each live candidate.

    A mask lets a token see the prompt and its own candidate. So the prompt's keys and values are never copied,
    and a candidate leaves by adding no more.
    """

    def __init__(self, device: torch.device) -> None:
        self._owners = torch.empty(0, dtype=torch.long, device=device)
        self._positions = torch.empty(0, dtype=torch.long, device=device)
        self._start = 0
        self._keys: dict[int, torch.Tensor] = {}
        self._values: dict[int, torch.Tensor] = {}
        self._masks: dict[tuple[int, int | None, int], torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self._keys.values(), *self._values.values()))

    def prefix(self, length: int) -> "SharedCache":
        """A copy of the prompt's first tokens."""
        copy = SharedCache(self._owners.device)
        copy._owners, copy._positions = self._owners[:length], self._positions[:length]
        copy._keys = {layer: buffer[:, :, :length].clone() for layer, buffer in self._keys.items()}
        copy._values = {layer: buffer[:, :, :length].clone() for layer, buffer in self._values.items()}
        return copy

    def begin(self, inputs: BatchInput) -> torch.Tensor:
        """Make the input's tokens the ones that attend in this pass. Returns their positions."""
        count = len(inputs.tokens)
        if inputs.candidates is None:
            owners, positions = [_PROMPT] * count, list(range(inputs.position, inputs.position + count))
        else:
            owners, positions = list(inputs.candidates), [inputs.position] * count
        self._start = len(self._owners)
        self._owners = torch.cat([self._owners, self._owners.new_tensor(owners)])
        self._positions = torch.cat([self._positions, self._positions.new_tensor(positions)])
        self._masks.clear()
        return self._positions[self._start :]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Tensors are [1, heads, new tokens, head size], in and out."""
        keys, values = self._store(self._keys, layer, key), self._store(self._values, layer, value)
        # Heads that share keys become rows of one head, so that the keys are read once.
        group, size = query.shape[1] // key.shape[1], query.shape[3]
        outputs, end = [], self._start
        for block in query.split(_QUERIES_AT_A_TIME, 2) if query.shape[2] > _QUERIES_AT_A_TIME else [query]:
            start, end = end, end + block.shape[2]
            output = scaled_dot_product_attention(
                block.reshape(1, key.shape[1], -1, size),
                keys.narrow(2, 0, end),
                values.narrow(2, 0, end),
                attn_mask=self._mask(start, end, window, group, query.dtype),
                scale=scale,
            )
            outputs.append(output.reshape(*block.shape[:3], -1))
        return torch.cat(outputs, dim=2) if outputs[1:] else outputs[0]

    def _store(self, layers: dict[int, torch.Tensor], layer: int, new: torch.Tensor) -> torch.Tensor:
        start, end = self._start, self._start + new.shape[2]
        buffer = layers.get(layer)
        if buffer is None or buffer.shape[2] < end:
            grown = new.new_empty(1, new.shape[1], end + max(_SPARE_TOKENS, end // 4), new.shape[3])
            if buffer is not None:
                grown[:, :, :start] = buffer[:, :, :start]
            buffer = layers[layer] = grown
        buffer[:, :, start:end] = new
        return buffer

    def _mask(self, start: int, end: int, window: int | None, group: int, dtype: torch.dtype) -> torch.Tensor:
        if (start, window, group) not in self._masks:
            positions, owners = self._positions[:end], self._owners[:end]
            age = positions[start:, None] - positions
            visible = ((owners == _PROMPT) | (owners == owners[start:, None])) & (age >= 0)
            if window:
                visible &= age < window
            mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            self._masks[start, window, group] = mask.repeat(group, 1)
        return self._masks[start, window, group]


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

    def run(self, batch: Sequence[tuple[BatchInput, SharedCache]]) -> Sequence[torch.Tensor]:
        tokens: list[int] = []
        wanted: list[range] = []
        for inputs, _ in batch:
            tokens += inputs.tokens
            wanted.append(range(len(tokens) - inputs.rows, len(tokens)))
        positions = torch.cat([cache.begin(inputs) for inputs, cache in batch])
        lengths = [len(inputs.tokens) for inputs, _ in batch]
        packed = _Pass([cache for _, cache in batch], lengths, self._windows)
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
