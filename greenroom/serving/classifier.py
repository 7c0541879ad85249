"""A sequence classifier from the Hub or a folder, as a reward model."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from greenroom.errors import BadInputError, TransientError, describe
from greenroom.hub.failures import explaining_hub_errors
from greenroom.serving.layout import lay_out_for_inference
from greenroom.serving.reward import LAST_TOKENS


class Classifier:
    """Scores by its one output, or by the log-probability of its last label if it has several."""

    def __init__(self, name: str, device: torch.device, compute: Executor) -> None:
        self._tokenizer, self._model = _load(name, device)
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
        # No token is this long, so the cut changes nothing but the time spent on a huge context.
        contexts = [context[-32 * self._max_tokens :]] * len(candidates)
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


def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    # Or transformers asks the Hub to open a pull request on a repo that has no safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        try:  # The cache first: a service must start while the Hub is down.
            tokenizer, model, missing = _fetch(name, device, local_files_only=True)
        except (OSError, ValueError):
            tokenizer, model, missing = _fetch(name, device, local_files_only=False)
    except Exception as error:
        _raise_any_outage(name, error)
        raise BadInputError(
            f"Cannot load the reward model {name!r} ({describe(error).splitlines()[0]}). "
            "Name a sequence classifier on the Hub, or its folder."
        ) from error
    if missing:
        raise BadInputError(
            f"The reward model {name!r} is not a trained sequence classifier: it lacks {min(missing)}. "
            "Name one that is."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A decoder finds the last token of each candidate by this id.
    model.config.pad_token_id = tokenizer.pad_token_id
    lay_out_for_inference(model.to(device))
    return tokenizer, model


def _raise_any_outage(name: str, error: BaseException | None) -> None:
    """transformers turns the Hub's errors into OSError, so the truth is among the causes."""
    while error is not None:
        try:
            with explaining_hub_errors(f"the reward model {name}"):
                raise error
        except TransientError:
            raise
        except BadInputError:
            return
        except Exception:
            error = error.__cause__


def _fetch(name: str, device: torch.device, *, local_files_only: bool) -> tuple[Any, Any, set[str]]:
    options: dict[str, Any] = {"local_files_only": local_files_only, "trust_remote_code": False}
    model, report = AutoModelForSequenceClassification.from_pretrained(
        name,
        dtype="auto" if device.type == "cuda" else torch.float32,
        weights_only=True,
        output_loading_info=True,
        **options,
    )
    tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left", padding_side="right", **options)
    return tokenizer, model, report["missing_keys"]
