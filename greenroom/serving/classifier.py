"""A sequence classifier from the Hub or a folder, as a reward model."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from transformers import AutoModelForSequenceClassification

from greenroom.serving.pretrained import load_tokenizer_and_model
from greenroom.serving.reward import LAST_TOKENS, ending


class Classifier:
    """Scores by its one output, or by the log-probability of its last label if it has several."""

    def __init__(
        self, name: str, device: torch.device, compute: Executor, revision: str | None = None
    ) -> None:
        self._tokenizer, self._model = load_tokenizer_and_model(
            AutoModelForSequenceClassification, name, device, revision
        )
        self._compute = compute
        self._max_tokens = min(
            LAST_TOKENS,
            self._tokenizer.model_max_length,
            getattr(self._model.config, "max_position_embeddings", None) or LAST_TOKENS,
        )

    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._compute, self._score, context, list(candidates))

    @torch.inference_mode()
    def _score(self, context: str, candidates: list[str]) -> list[float]:
        contexts = [ending(context, self._max_tokens)] * len(candidates)
        inputs = self._tokenizer(
            contexts,
            candidates,
            truncation="longest_first",
            max_length=self._max_tokens,
            padding=True,
            return_tensors="pt",
        )
        logits: torch.Tensor = self._model(**inputs.to(self._model.device)).logits.float()
        return (logits if logits.shape[1] == 1 else logits.log_softmax(-1))[:, -1].tolist()
