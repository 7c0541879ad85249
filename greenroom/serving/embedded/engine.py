"""The scheduler: requests join and leave one running batch between passes.

Who waits and who runs is decided on the event loop, and passes run on the one compute thread,
so nothing needs a lock.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from greenroom.errors import BadInputError, GreenroomError, describe
from greenroom.serving.embedded import kernels, sampler
from greenroom.serving.embedded.model import Vocabulary
from greenroom.serving.embedded.request import Request
from greenroom.serving.embedded.runner import BatchInput, Runner
from greenroom.serving.engine import (
    TOP_LOGPROBS,
    Delta,
    Deltas,
    Prediction,
    Sampling,
    check_tokens,
    fit_to_context,
)

logger = logging.getLogger(__name__)

_Outcome = list[Delta] | Exception

# Each new prompt is compared with all that are kept.
_MOST_PROMPTS = 256


@dataclass(frozen=True)
class Limits:
    context: int | None
    # Keys and values that the running requests may come to hold, together.
    cache_tokens: int = 32768
    # Candidates in a pass. A request with more runs alone.
    candidates: int = 64
    # Longer prompts are read over several passes, so that running requests keep moving.
    prompt_tokens_per_pass: int = 512
    # Keys and values of earlier prompts, kept for their next turns.
    prefix_bytes: int = 256 * 2**20


class EmbeddedEngine:
    def __init__(self, runner: Runner, vocabulary: Vocabulary, limits: Limits, compute: Executor) -> None:
        self._runner = runner
        self._vocabulary = vocabulary
        self._limits = limits
        self._compute = compute
        self._prefixes = _PrefixCache(runner, limits.prefix_bytes)
        # In order of arrival.
        self._outcomes: dict[Request, asyncio.Queue[_Outcome]] = {}
        self._loop: asyncio.Task[None] | None = None

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Deltas:
        sampling = self._fit(prompt, sampling)
        request = Request(prompt, sampling, self._vocabulary, self._runner.new_cache())
        outcomes = self._outcomes[request] = asyncio.Queue()
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run_until_idle())
        try:
            unfinished = sampling.n
            while unfinished:
                outcome = await outcomes.get()
                if isinstance(outcome, Exception):
                    raise GreenroomError(f"Generation failed: {describe(outcome)}") from outcome
                for delta in outcome:
                    unfinished -= bool(delta.finish_reason)
                    yield delta
        finally:
            self._outcomes.pop(request, None)

    async def predict(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Prediction]:
        self._fit([*prompt, *reply], Sampling(max_tokens=0))
        tokens, cache, size = [*prompt, *reply], self._runner.new_cache(), self._limits.prompt_tokens_per_pass
        predictions: list[Prediction] = []
        for start in range(0, len(tokens) - 1, size):
            end = min(start + size, len(tokens) - 1)
            expected = tokens[max(start + 1, len(prompt)) : end + 1]
            inputs = BatchInput(tokens[start:end], start, logits_to_keep=max(1, len(expected)))
            predictions += await asyncio.get_running_loop().run_in_executor(
                self._compute, self._read, inputs, cache, expected
            )
        return predictions

    @torch.inference_mode()
    def _read(self, inputs: BatchInput, cache: Any, expected: list[int]) -> list[Prediction]:
        (logits,) = self._run([(inputs, cache)])
        if not expected:
            return []
        scored = sampler.score(logits, expected, TOP_LOGPROBS)
        # As in vLLM, a token comes after all that it is tied with.
        ranks = (logits >= logits[range(len(expected)), expected][:, None]).sum(-1).tolist()
        return [
            Prediction(rank, tuple(own.top_logprobs.values()))
            for rank, own in zip(ranks, scored, strict=True)
        ]

    def _run(self, batch: Sequence[tuple[BatchInput, Any]]) -> Sequence[torch.Tensor]:
        kernels.use_free_cores()
        return self._runner.run(batch)

    def _fit(self, prompt: Sequence[int], sampling: Sampling) -> Sampling:
        check_tokens(prompt, sampling, self._vocabulary.size)
        sampling = fit_to_context(prompt, sampling, self._limits.context)
        room = (self._limits.cache_tokens - len(prompt)) // sampling.n
        if room < sampling.shortest_reply:
            raise BadInputError(
                f"The prompt and {sampling.n} candidates of {sampling.shortest_reply} tokens exceed the "
                f"{self._limits.cache_tokens} tokens that the engine holds. Ask for fewer or shorter ones."
            )
        return replace(sampling, max_tokens=min(sampling.max_tokens, room))

    async def _run_until_idle(self) -> None:
        while batch := self._next_batch():
            try:
                outcomes = await asyncio.get_running_loop().run_in_executor(self._compute, self._step, batch)
            except Exception as error:  # If this loop ended, every request would wait for good.
                logger.exception("A pass over %d requests failed.", len(batch))
                outcomes = dict.fromkeys(batch, error)
            for request, outcome in outcomes.items():
                if request in self._outcomes:
                    self._outcomes[request].put_nowait(outcome)
                    if isinstance(outcome, Exception) or not request.live:
                        del self._outcomes[request]
                        # It no longer counts toward the limits, however slowly its client reads.
                        request.cache = None

    def _next_batch(self) -> list[Request]:
        """The oldest requests that fit. Their needs only shrink, so one that has started stays in."""
        batch: list[Request] = []
        candidates = tokens = 0
        for request in self._outcomes:
            candidates += len(request.live)
            tokens += request.most_tokens
            if batch and (candidates > self._limits.candidates or tokens > self._limits.cache_tokens):
                break
            batch.append(request)
        return batch

    @torch.inference_mode()
    def _step(self, batch: list[Request]) -> dict[Request, _Outcome]:
        scheduled = {}
        budget = self._limits.prompt_tokens_per_pass
        for request in batch:
            if budget and request.may_resume:
                self._prefixes.resume(request)
            unread = request.unread
            if budget or not unread:
                scheduled[request] = request.next_input(budget)
                budget -= unread - request.unread
        logits = self._run([(inputs, request.cache) for request, inputs in scheduled.items()])
        for request, inputs in scheduled.items():
            if inputs.candidates is None and not request.unread:
                self._prefixes.keep(request)
        return {request: _advance(request, rows) for request, rows in zip(scheduled, logits, strict=True)}


def _advance(request: Request, logits: torch.Tensor) -> _Outcome:
    try:
        return request.advance(logits)
    except Exception as error:  # It fails alone; the rest of its batch goes on.
        logger.exception("A request failed.")
        return error


@dataclass(frozen=True, eq=False)
class _Prefix:
    salt: str | None
    tokens: NDArray[np.int64]
    cache: Any


class _PrefixCache:
    """Keys and values of recent prompts, for a next turn that begins as one of them did.

    Prompts with different salts share nothing, so one caller cannot time what another has sent.
    """

    def __init__(self, runner: Runner, most_bytes: int) -> None:
        self._runner = runner
        self._most_bytes = most_bytes
        # The one that was needed longest ago comes first.
        self._kept: list[_Prefix] = []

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
        self._kept = [*self._kept, _Prefix(request.cache_salt, tokens, cache)][-_MOST_PROMPTS:]
        excess = sum(kept.cache.nbytes for kept in self._kept) - self._most_bytes
        while excess > 0:
            excess -= self._kept.pop(0).cache.nbytes

    def _shared(self, salt: str | None, tokens: NDArray[np.int64]) -> dict[_Prefix, int]:
        return {kept: _common_length(kept.tokens, tokens) for kept in self._kept if kept.salt == salt}


def _common_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
