"""Attention over one request's tokens, stored once in the order in which they came.

The prompt comes first, then each step's token of each live candidate. A mask lets a token see the
prompt and its own candidate. So the prompt's keys and values are never copied, and a candidate
leaves by adding no more.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

from greenroom.serving.embedded.runner import Feed

_PROMPT = -1
_SPARE_TOKENS = 256
# No token sees one stored after it, so a prompt that is read in blocks skips nearly half of the products.
_QUERIES_AT_A_TIME = 128


class SharedCache:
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

    def begin(self, feed: Feed) -> torch.Tensor:
        """Make the feed's tokens the ones that attend in this pass. Returns their positions."""
        count = len(feed.tokens)
        if feed.candidates is None:
            owners, positions = [_PROMPT] * count, list(range(feed.position, feed.position + count))
        else:
            owners, positions = list(feed.candidates), [feed.position] * count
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
