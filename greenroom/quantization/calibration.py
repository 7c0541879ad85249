"""Calibration, block by block: one pass of its text through the original weights, then GPTQ."""

import functools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from greenroom.checkpoints import families
from greenroom.checkpoints.headers import TensorSpec
from greenroom.checkpoints.tensors import DTYPES, Checkpoint, ShardWriter
from greenroom.quantization import gptq, rounding
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.layout import Segment
from greenroom.quantization.plan import Scheme
from greenroom.quantization.rounding import require_finite, write_weight
from greenroom.quantization.workers import across_cores, piece_elements
from greenroom.system.devices import fastest_dtype

logger = logging.getLogger(__name__)

_PIECES_IN_A_BATCH = 8
_TOKENS_AT_ONCE = 4096
_BANDS = 8
_NARROWEST_BAND = 144
_DAMPING = 0.3
_ATTEMPTS = 4


@dataclass(eq=False)
class Input:
    """What some projections read, with the lower half of its Hessian."""

    projections: list[TensorSpec]
    hessian: Tensor
    tokens: int = 0

    def feedback(self) -> gptq.Feedback:
        """Damps more while Cholesky refuses the Hessian, and in the end falls back to plain rounding."""
        columns = len(self.hessian)
        if self.tokens:
            # The fewer tokens there are for each column, the less their correlations are to be trusted.
            damping = _DAMPING * math.sqrt(columns / self.tokens)
            for attempt in range(_ATTEMPTS):
                feedback, worked = gptq.factor(self.hessian, damping * 10**attempt)
                if worked:
                    return feedback
            logger.warning(
                "The Hessian of %s cannot be factored, so it is rounded plainly", self.projections[0].name
            )
        return gptq.no_feedback(columns, self.hessian.device)


class Calibrator:
    def __init__(
        self, source: Checkpoint, sequences: Sequence[Sequence[int]], scheme: Scheme, device: torch.device
    ) -> None:
        self.model = BlockwiseModel(source, sequences, device, fastest_dtype(device))
        self._source, self._scheme, self._device = source, scheme, device

    def take(self, segment: Segment, writer: ShardWriter) -> None:
        """Write the segment's projections. Segments must come in order."""
        if not self.model.hidden:
            self.model.embed()
        projections = [self._source.tensors[name] for name in segment.writes if families.is_projection(name)]
        inputs = _inputs_of(projections, self._device)
        for spec in projections:
            require_finite(spec.name, self._source.read(spec.name, self._device))
        if segment.block is not None and self.model.has_block(segment.block):
            with self.model.block(segment.block, segment.reads) as block:
                _observe(self.model, segment.block, block, inputs)
        if unseen := [spec.name for input_ in inputs if not input_.tokens for spec in input_.projections]:
            logger.info(
                "No calibration token reached %s and %d more, so they are rounded plainly",
                unseen[0],
                len(unseen) - 1,
            )
        across_cores(functools.partial(self._round, writer), list(self._batches(inputs)), self._device)

    def _batches(self, inputs: list[Input]) -> Iterator[list[Input]]:
        """Inputs whose weights have one shape, as a mixture's experts do. The widest come first."""
        alike = defaultdict(list)
        for input_ in inputs:
            alike[len(input_.hessian), sum(spec.rows for spec in input_.projections)].append(input_)
        for (columns, rows), same in sorted(alike.items(), reverse=True):
            size = max(1, _PIECES_IN_A_BATCH * piece_elements(self._device) // (columns * max(rows, columns)))
            yield from (same[start : start + size] for start in range(0, len(same), size))

    def _round(self, writer: ShardWriter, batch: list[Input]) -> None:
        feedbacks = [input_.feedback() for input_ in batch]
        weights = [torch.cat([self._weight(spec.name) for spec in input_.projections]) for input_ in batch]
        scales = [self._scales(*each) for each in zip(batch, weights, feedbacks, strict=True)]
        codes = gptq.round_columns(weights, scales, feedbacks)
        for input_, rounded, scale in zip(batch, codes, scales, strict=True):
            rows = [spec.rows for spec in input_.projections]
            parts = zip(input_.projections, rounded.split(rows), scale.split(rows), strict=True)
            for spec, part, its_scale in parts:
                packed = rounding.pack_nibbles(part)
                write_weight(writer, spec, self._scheme, packed, its_scale.to(DTYPES[spec.dtype]))

    def _weight(self, name: str) -> Tensor:
        return self._source.read(name, self._device).float()

    def _scales(self, input_: Input, weight: Tensor, feedback: gptq.Feedback) -> Tensor:
        assert self._scheme.group_size
        dtype = DTYPES[input_.projections[0].dtype]
        pieces = weight.split(max(1, piece_elements(self._device) // weight.shape[1]))
        scales = [gptq.search_scales(p, feedback.costs, self._scheme.group_size, dtype) for p in pieces]
        return torch.cat(scales)


def _inputs_of(projections: Iterable[TensorSpec], device: torch.device) -> list[Input]:
    readers = defaultdict(list)
    for spec in projections:
        readers[families.input_of(spec.name), spec.shape[1]].append(spec)
    return [Input(specs, torch.zeros(width, width, device=device)) for (_, width), specs in readers.items()]


def _observe(model: BlockwiseModel, number: int, block: nn.Module, inputs: list[Input]) -> None:
    """Take the model's sequences through the block, and add what they show to `inputs`."""
    device = model.hidden[0].device
    this_thread = threading.local()

    def note(input_: Input, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        this_thread.seen[input_] = gptq.directions(arguments[0].flatten(end_dim=-2))

    def run(sequence: int) -> dict[Input, Tensor]:
        seen: dict[Input, Tensor] = {}
        this_thread.seen = seen
        model.advance(number, sequence)
        return seen

    readers = [
        families.name_in_block(input_.projections[0].name).removesuffix(".weight") for input_ in inputs
    ]
    hooks = [
        block.get_submodule(reader).register_forward_pre_hook(functools.partial(note, input_))
        for reader, input_ in zip(readers, inputs, strict=True)
    ]
    for sequences in _rounds([hidden.shape[1] for hidden in model.hidden]):
        _add(across_cores(run, sequences, device), inputs, device)
    for hook in hooks:
        hook.remove()


def _add(seen: list[dict[Input, Tensor]], inputs: list[Input], device: torch.device) -> None:
    """In the order of the sequences, so that sums do not depend on which thread was first."""
    bands = []
    for input_ in inputs:
        if parts := [each.pop(input_) for each in seen if input_ in each]:
            joined, columns = torch.cat(parts), len(input_.hessian)
            input_.tokens += len(joined)
            height = max(_NARROWEST_BAND, columns // _BANDS)
            bands += [(input_.hessian, joined, slice(top, top + height)) for top in range(0, columns, height)]
    bands.sort(key=lambda band: -band[2].stop)  # The largest first, so that the cores finish together.
    across_cores(lambda band: gptq.accumulate(*band), bands, device)


def _rounds(lengths: list[int]) -> Iterator[list[int]]:
    sequences, tokens = [], 0
    for sequence in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        sequences.append(sequence)
        tokens += lengths[sequence]
        if tokens >= _TOKENS_AT_ONCE:
            yield sequences
            sequences, tokens = [], 0
    yield sequences
