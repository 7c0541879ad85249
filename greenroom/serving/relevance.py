"""A sentence-embedding model as a reward model: a good reply is about the last message, and is not that message."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from transformers import AutoModel

from greenroom.serving.pretrained import load_tokenizer_and_model
from greenroom.serving.reward import LAST_TOKENS, ending

# Beyond this cosine a reply says the message again in other words, and an exact echo ends at -1.
_CLOSEST = 0.8
_SPEAKER_OR_MARKUP = re.compile(r"<\|im_start\|>\w+|<[^<>\s]+>|^[^:\n]{1,64}:(?= |$)", re.MULTILINE)


class Relevance:
    def __init__(
        self, name: str, device: torch.device, compute: Executor, revision: str | None = None
    ) -> None:
        self._tokenizer, self._model = load_tokenizer_and_model(AutoModel, name, device, revision)
        self._compute = compute

    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        texts = [last_line_said(context), *candidates]
        return await asyncio.get_running_loop().run_in_executor(self._compute, self._score, texts)

    @torch.inference_mode()
    def _score(self, texts: list[str]) -> list[float]:
        longest = min(LAST_TOKENS, self._tokenizer.model_max_length)
        inputs = self._tokenizer(
            texts, truncation=True, max_length=longest, padding=True, return_tensors="pt"
        )
        states = self._model(**inputs.to(self._model.device)).last_hidden_state.float()
        vectors = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1), dim=-1)
        cosines = vectors[1:] @ vectors[0]
        return (cosines - 2 / (1 - _CLOSEST) * (cosines - _CLOSEST).clamp(min=0)).tolist()


def last_line_said(context: str) -> str:
    lines = _SPEAKER_OR_MARKUP.sub("", ending(context)).splitlines()
    return next(filter(None, map(str.strip, reversed(lines))), "")
