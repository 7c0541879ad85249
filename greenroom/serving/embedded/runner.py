"""One forward pass for a batch of requests, and the way of running it that suits any model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Feed:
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

    def run(self, batch: Sequence[tuple[Feed, Any]]) -> Sequence[torch.Tensor]:
        """For each feed and its cache, the next logits, in `feed.rows` rows."""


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

    def run(self, batch: Sequence[tuple[Feed, _OwnCache]]) -> Sequence[torch.Tensor]:
        return [self._run_one(feed, cache) for feed, cache in batch]

    def _run_one(self, feed: Feed, cache: _OwnCache) -> torch.Tensor:
        tokens = torch.tensor([feed.tokens], device=self._model.device)
        if feed.candidates is not None:
            tokens = tokens.T
            if list(feed.candidates) != cache.candidates:
                rows = [cache.candidates.index(c) if cache.candidates else 0 for c in feed.candidates]
                cache.state.reorder_cache(tokens.new_tensor(rows))
                cache.candidates = list(feed.candidates)
        output = self._model(
            input_ids=tokens, cache=cache.state, use_cache=True, logits_to_keep=feed.logits_to_keep
        )
        cache.state = output.cache
        logits: torch.Tensor = output.logits[:, -feed.logits_to_keep :].flatten(0, 1)
        return logits
