"""Damage: how far the written files' next-token distributions are from the original's."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from greenroom.checkpoints.tensors import Checkpoint
from greenroom.errors import GreenroomError
from greenroom.formats.profiles import Damage
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.chats import FIRST_LOOK_CHATS, DamageText, DamageTokens, damage_tokens
from greenroom.quantization.layout import Segment, plan_segments
from greenroom.quantization.workers import across_cores, explaining_gpu_memory
from greenroom.system.progress import report

T = TypeVar("T")

_CHATS_IN_A_BATCH = 5
_BATCHES_THROUGH_THE_HEAD = 4
_RESAMPLES = 10_000
# For the low end and the high one. They lie beyond 2.5% since there may be two looks, and since a few chats
# often lack the rare ones with a high KL. benchmarks/damage_gates.py measures the coverage.
_QUANTILES = (0.99, 0.001)


class ChatDamage(NamedTuple):
    """Sums over one chat's counted tokens."""

    tokens: int
    kl: float
    agreed: int
    predicted: int


class DamageMeter:
    """Runs both models side by side, a segment at a time, so it needs a segment's files only during that segment."""

    def __init__(
        self,
        original: Checkpoint,
        quantized: Checkpoint,
        text: DamageText,
        device: torch.device,
        *,
        whole: bool,
    ) -> None:
        """Unless it is to read the `whole` text, it takes a first look."""
        self.text, self._device = text, device
        chats = damage_tokens(original.folder, text.chats)[: None if whole else FIRST_LOOK_CHATS]
        self._batches = _in_runs(sorted(chats, key=lambda chat: len(chat.tokens)), _CHATS_IN_A_BATCH)
        # No token attends to later ones, so padding at the end changes nothing.
        padded = [
            [chat.tokens + chat.tokens[-1:] * (len(batch[-1].tokens) - len(chat.tokens)) for chat in batch]
            for batch in self._batches
        ]
        self.models = [BlockwiseModel(checkpoint, padded, device) for checkpoint in (original, quantized)]

    def take(self, segment: Segment) -> None:
        """Segments must come in order."""
        original, quantized = self.models
        if not original.hidden:
            original.embed()
            if segment.writes:
                quantized.embed()
            else:  # A tied embedding is written last, and is put to the test as the head.
                quantized.hidden = list(original.hidden)
        elif segment.block is not None and original.has_block(segment.block):
            run = functools.partial(_run_block, segment.block, segment.reads)
            across_cores(run, self.models, self._device)

    def result(self) -> Damage:
        tokens, kl, agreed, predicted = np.array(self.by_chat()).T
        return Damage(
            kl=float(kl.sum() / tokens.sum()),
            top1_agreement=float(agreed.sum() / tokens.sum()),
            original_accuracy=float(predicted.sum() / tokens.sum()),
            interval=kl_interval(kl, tokens),
            text=self.text.name,
            chats=len(tokens),
            tokens=int(tokens.sum()),
            unread_chats=len(self.text.chats) - len(tokens),
        )

    def by_chat(self) -> list[ChatDamage]:
        """Ends the pass."""
        chats = [chat for batch in self._batches for chat in batch]
        states = [[row for batch in model.hidden for row in batch] for model in self.models]
        found: list[ChatDamage] = []
        for run in _in_runs(range(len(chats)), _CHATS_IN_A_BATCH * _BATCHES_THROUGH_THE_HEAD):
            for model, rows in zip(self.models, states, strict=True):
                model.hidden = [rows[n][None, : len(chats[n].tokens)][:, -chats[n].counted :] for n in run]
            found += self._through_the_head([chats[n] for n in run])
        return found

    def _through_the_head(self, chats: Sequence[DamageTokens]) -> Iterator[ChatDamage]:
        kl, likeliest = compare(zip(*(model.logits() for model in self.models), strict=True))
        if not kl.isfinite().all():
            raise GreenroomError(
                "The model's logits are not finite, so its weights are broken. Check the source."
            )
        sizes = [chat.counted for chat in chats]
        parts = zip(chats, kl.to("cpu").split(sizes), likeliest.to("cpu").split(sizes, dim=1), strict=True)
        for chat, its_kl, (originals, ours) in parts:
            following = originals.new_tensor([*chat.tokens[1:], -1][-chat.counted :])
            agreed, predicted = (int((originals == other).sum()) for other in (ours, following))
            yield ChatDamage(chat.counted, max(0.0, its_kl.sum().item()), agreed, predicted)


def measure_damage(
    original: Path,
    quantized: Path,
    device: torch.device,
    text: DamageText | None = None,
    bound: float | None = None,
) -> Damage:
    """By default on our own chats. It reads them all only if a first look leaves open how it stands to `bound`."""
    text = text or DamageText.built_in()
    with explaining_gpu_memory(device):
        damage = run_meter(original, quantized, device, text, whole=False).result()
        if bound is not None and damage.needs_second_look(bound):
            damage = run_meter(original, quantized, device, text, whole=True).result()
    return damage


def run_meter(
    original: Path, quantized: Path, device: torch.device, text: DamageText, *, whole: bool
) -> DamageMeter:
    source = Checkpoint.whole(original)
    segments = plan_segments(source.tensors)
    meter = DamageMeter(source, Checkpoint.whole(quantized), text, device, whole=whole)
    for done, segment in enumerate(segments, start=1):
        meter.take(segment)
        report("measure damage", done, len(segments))
    return meter


def kl_interval(kl: np.ndarray, tokens: np.ndarray) -> tuple[float, float]:
    """Of the mean KL per token, from each chat's sums. They are skewed, so it is a bootstrap-t of the logarithm."""

    def log_mean_and_error(kl: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total, count = kl.sum(-1, keepdims=True), tokens.sum(-1, keepdims=True)
        return np.log(total / count)[..., 0], np.linalg.norm(kl / total - tokens / count, axis=-1)

    mean = float(kl.sum() / tokens.sum())
    if mean == 0:
        return 0.0, 0.0
    drawn = np.random.default_rng(0).integers(len(kl), size=(_RESAMPLES, len(kl)))
    with np.errstate(all="ignore"):  # A resample may have no KL, or no spread.
        log_mean, error = log_mean_and_error(kl, tokens)
        log_means, errors = log_mean_and_error(kl[drawn], tokens[drawn])
        pivots = np.nan_to_num((log_means - log_mean) / errors)
        ends = np.exp(log_mean - np.quantile(pivots, _QUANTILES, method="nearest") * error)
    low, high = ends.clip((kl / tokens).min(), (kl / tokens).max()).tolist()
    return min(low, mean), max(high, mean)


def _in_runs(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _run_block(number: int, names: Sequence[str], model: BlockwiseModel) -> None:
    with model.block(number, names):
        for sequence in range(len(model.hidden)):
            model.advance(number, sequence)


def compare(slices: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
    """Each token's KL divergence, and each side's likeliest token, from slices of both logits."""
    log_masses, mean_gaps, peaks, places = [], [], [], []
    first = 0
    for original, quantized in slices:
        both = torch.stack((original, quantized))
        peak, place = both.max(dim=-1)
        masses = both.sub_(peak.unsqueeze(-1)).exp_()
        mass = masses.sum(dim=-1)
        log_masses.append(mass.double().log() + peak)
        mean_gaps.append(torch.linalg.vecdot(masses[0], original - quantized) / mass[0])
        peaks.append(peak)
        places.append(first + place)
        first += original.shape[-1]
    by_slice = torch.stack(log_masses)  # (slices, 2, tokens)
    log_totals = by_slice.logsumexp(dim=0)
    kl = (by_slice[:, 0].softmax(dim=0) * torch.stack(mean_gaps)).sum(dim=0) - log_totals[0] + log_totals[1]
    best_slice = torch.stack(peaks).argmax(dim=0)
    return kl, torch.stack(places).gather(0, best_slice.unsqueeze(0))[0]
