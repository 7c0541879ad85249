"""A sequence classifier that reads texts, or pairs of them, in batches."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from greenroom.devices import choose_device, fastest_dtype
from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.models.deberta import skip_distant_positions

# A text, and the one that the model is to read beside it, if any.
Reading = tuple[str, str | None]

_MAX_TOKENS = 512
# A model of this size is quick in float32.
_SMALL_MODEL_BYTES = 200 * 2**20
_TOKENS_IN_A_BATCH = {"cpu": 512, "cuda": 16_384}


class Reader:
    def __init__(self, folder: Path, device: str = "auto") -> None:
        self._device = choose_device(device)
        self._model = _load(folder, self._device)
        self.config = self._model.config
        self.labels = [label for _, label in sorted((self.config.id2label or {}).items())]
        # A reply that spells out a special token, such as </s>, is still only text.
        self._tokenizer = AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=False,
            split_special_tokens=True,
            truncation_side="left",
            padding_side="right",
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        # A decoder finds the last token of each text by this id.
        self.config.pad_token_id = self._tokenizer.pad_token_id
        positions = getattr(self.config, "max_position_embeddings", None) or _MAX_TOKENS
        self._max_tokens = min(_MAX_TOKENS, self._tokenizer.model_max_length, positions)

    @torch.inference_mode()
    def logits(self, readings: Sequence[Reading]) -> torch.Tensor:
        """A row for each. What is too long loses its beginning."""
        encoded = {
            reading: self._tokenizer(*reading, truncation=True, max_length=self._max_tokens)
            for reading in dict.fromkeys(readings)
        }
        rows: dict[Reading, torch.Tensor] = {}
        for batch in self._batches({reading: len(each["input_ids"]) for reading, each in encoded.items()}):
            inputs = self._tokenizer.pad([encoded[reading] for reading in batch], return_tensors="pt")
            logits: torch.Tensor = self._model(**inputs.to(self._device)).logits.float().cpu()
            if not logits.isfinite().all():
                raise GreenroomError("its output is not a number, so its weights are broken.")
            rows.update(zip(batch, logits, strict=True))
        return (
            torch.stack([rows[each] for each in readings]) if readings else torch.empty(0, len(self.labels))
        )

    def _batches(self, lengths: dict[Reading, int]) -> Iterator[list[Reading]]:
        """Readings of like length go together, and waste little on padding."""
        batch: list[Reading] = []
        for reading in sorted(lengths, key=lengths.__getitem__):
            if batch and (len(batch) + 1) * lengths[reading] > _TOKENS_IN_A_BATCH[self._device.type]:
                yield batch
                batch = []
            batch.append(reading)
        if batch:
            yield batch


def _dtype(folder: Path, device: torch.device) -> torch.dtype | str:
    if device.type == "cuda":
        return "auto"
    is_large = sum(path.stat().st_size for path in folder.glob("*.safetensors")) > _SMALL_MODEL_BYTES
    return fastest_dtype(device) if is_large else torch.float32


def _load(folder: Path, device: torch.device) -> PreTrainedModel:
    model: PreTrainedModel
    model, loading = AutoModelForSequenceClassification.from_pretrained(
        folder,
        dtype=_dtype(folder, device),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(loading["missing_keys"]):
        raise BadInputError(f"it is not a trained classifier: its weights lack {missing[0]}. Choose another.")
    model.config.use_cache = False
    skip_distant_positions(model)
    torch.nn.Module.to(model, device)
    return model
