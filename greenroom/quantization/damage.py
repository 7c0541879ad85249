"""Damage: how far the written files' next-token distributions are from the original's."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from greenroom.checkpoints.tensors import Checkpoint
from greenroom.errors import GreenroomError
from greenroom.formats.profiles import Damage
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.chats import damage_tokens
from greenroom.quantization.layout import Segment, plan_segments
from greenroom.quantization.workers import across_cores, explaining_gpu_memory
from greenroom.system.progress import report


class DamageMeter:
    """Runs both models side by side, a segment at a time, so it needs a segment's files only during that segment."""

    def __init__(
        self,
        original: Checkpoint,
        quantized: Checkpoint,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
    ) -> None:
        self.models = [BlockwiseModel(checkpoint, sequences, device) for checkpoint in (original, quantized)]
        self._device = device
        self._next_tokens = [token for sequence in sequences for token in (*sequence[1:], -1)]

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
        kl, (originals, ours) = compare(zip(*(model.logits() for model in self.models), strict=True))
        if not kl.isfinite().all():
            raise GreenroomError(
                "The model's logits are not finite, so its weights are broken. Check the source."
            )
        return Damage(
            kl=max(0.0, kl.mean().item()),
            top1_agreement=(originals == ours).float().mean().item(),
            original_accuracy=(originals == originals.new_tensor(self._next_tokens)).float().mean().item(),
        )


def measure_damage(original: Path, quantized: Path, device: torch.device) -> Damage:
    """On our own chats, which are never used for calibration."""
    source = Checkpoint.whole(original)
    sequences = damage_tokens(original)
    segments = plan_segments(source.tensors)
    with explaining_gpu_memory(device):
        meter = DamageMeter(source, Checkpoint.whole(quantized), sequences, device)
        for done, segment in enumerate(segments, start=1):
            meter.take(segment)
            report("measure damage", done, len(segments))
        return meter.result()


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
