"""Keys and values of recent prompts, for a next turn that begins as one of them did."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.serving.embedded.request import Request
from greenroom.serving.embedded.runner import Runner

# Each new prompt is compared with all that are kept.
_MOST_PROMPTS = 256


@dataclass(frozen=True, eq=False)
class _Kept:
    salt: str | None
    tokens: NDArray[np.int64]
    cache: Any


class PrefixCache:
    """Prompts with different salts share nothing, so one caller cannot time what another has sent."""

    def __init__(self, runner: Runner, most_bytes: int) -> None:
        self._runner = runner
        self._most_bytes = most_bytes
        # The one that was needed longest ago comes first.
        self._kept: list[_Kept] = []

    def resume(self, request: Request) -> None:
        # The last token is always read, for its logits.
        shared = self._shared(request.cache_salt, np.array(request.prompt[:-1], np.int64))
        if any(shared.values()):
            best = max(shared, key=shared.__getitem__)
            request.resume_from(self._runner.copy_prefix(best.cache, shared[best]), shared[best])
            self._kept.remove(best)
            self._kept.append(best)

    def keep(self, request: Request) -> None:
        """Keep the prompt that it has just read, in place of those that it continues."""
        tokens = np.array(request.prompt, np.int64)
        cache = self._runner.copy_prefix(request.cache, len(tokens))
        if cache is None or cache.nbytes > self._most_bytes:
            return
        shared = self._shared(request.cache_salt, tokens)
        self._kept = [kept for kept in self._kept if shared.get(kept) != len(kept.tokens)]
        self._kept = [*self._kept, _Kept(request.cache_salt, tokens, cache)][-_MOST_PROMPTS:]
        excess = sum(kept.cache.nbytes for kept in self._kept) - self._most_bytes
        while excess > 0:
            excess -= self._kept.pop(0).cache.nbytes

    def _shared(self, salt: str | None, tokens: NDArray[np.int64]) -> dict[_Kept, int]:
        return {kept: _common_length(kept.tokens, tokens) for kept in self._kept if kept.salt == salt}


def _common_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
