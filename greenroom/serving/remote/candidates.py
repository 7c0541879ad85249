"""From the chunks of a completions stream to deltas, with every stop string applied."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from greenroom.schema import Value
from greenroom.serving.engine import Delta, FinishReason, Sampling
from greenroom.serving.stops import StopScanner


class _Choice(Value):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None


class _Usage(Value):
    completion_tokens: int


class Chunk(Value):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: object = None


@dataclass
class _Candidate:
    scanner: StopScanner
    tokens: int = 0


class Candidates:
    """A chunk counts as one token until the engine's own count arrives, which may be after the last text."""

    def __init__(self, sampling: Sampling, silent_tokens: Collection[str]) -> None:
        self._min_tokens = sampling.min_tokens
        self._silent = re.compile("|".join(map(re.escape, silent_tokens)) or "(?!)")
        self._live = {index: _Candidate(StopScanner(sampling.stop)) for index in range(sampling.n)}
        self._counted = 0
        self._is_any_cut_short = False
        self.last: Delta | None = None

    @property
    def unfinished(self) -> int:
        return len(self._live)

    @property
    def need_no_more(self) -> bool:
        """All have ended, but the engine is still writing one that it could not know to stop."""
        return not self._live and self._is_any_cut_short

    def take(self, chunk: Chunk) -> Iterator[Delta]:
        """The delta that ends the last candidate is kept back, in `last`."""
        for choice in chunk.choices:
            if choice.index in self._live:
                delta = self._extend(choice, chunk.usage if len(chunk.choices) == 1 else None)
                self._counted += delta.tokens
                if self._live:
                    yield delta
                else:
                    self.last = delta
        if self.last and chunk.usage and not chunk.choices:
            uncounted = max(0, chunk.usage.completion_tokens - self._counted)
            self.last = replace(self.last, tokens=self.last.tokens + uncounted)

    def _extend(self, choice: _Choice, own_usage: _Usage | None) -> Delta:
        candidate = self._live[choice.index]
        tokens = max(0, own_usage.completion_tokens - candidate.tokens) if own_usage else 1
        candidate.tokens += tokens
        text = self._silent.sub("", choice.text or "")
        may_stop = candidate.tokens > self._min_tokens
        text = candidate.scanner.feed(text, last=bool(choice.finish_reason), may_stop=may_stop)
        reason: FinishReason | None = None
        if candidate.scanner.stopped or choice.finish_reason:
            reason = (
                "length" if choice.finish_reason == "length" and not candidate.scanner.stopped else "stop"
            )
            self._is_any_cut_short |= not choice.finish_reason
            del self._live[choice.index]
        return Delta(choice.index, text, tokens, reason)
