"""q4, block by block: one pass of the calibration text through the original weights, then GPTQ."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from greenroom.devices import fastest_dtype
from greenroom.quantization import codes, families, gptq
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.checkpoint import DTYPES, Checkpoint, ShardWriter
from greenroom.quantization.hessians import Input, inputs_of, watch
from greenroom.quantization.rounding import require_finite, write_weight
from greenroom.quantization.schemes import Scheme
from greenroom.quantization.shards import Segment
from greenroom.quantization.workers import across_cores, piece_elements

logger = logging.getLogger(__name__)

_PIECES_IN_A_BATCH = 8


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
        inputs = inputs_of(projections, self._device)
        for spec in projections:
            require_finite(spec.name, self._source.read(spec.name, self._device))
        if segment.block is not None and self.model.has_block(segment.block):
            with self.model.block(segment.block, segment.reads) as block:
                watch(self.model, segment.block, block, inputs)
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
        for input_, rounded, scale in zip(
            batch, gptq.round_columns(weights, scales, feedbacks), scales, strict=True
        ):
            rows = [spec.rows for spec in input_.projections]
            for spec, part, its_scale in zip(
                input_.projections, rounded.split(rows), scale.split(rows), strict=True
            ):
                write_weight(
                    writer, spec, self._scheme, codes.pack_nibbles(part), its_scale.to(DTYPES[spec.dtype])
                )

    def _weight(self, name: str) -> Tensor:
        return self._source.read(name, self._device).float()

    def _scales(self, input_: Input, weight: Tensor, feedback: gptq.Feedback) -> Tensor:
        assert self._scheme.group_size
        dtype = DTYPES[input_.projections[0].dtype]
        pieces = weight.split(max(1, piece_elements(self._device) // weight.shape[1]))
        return torch.cat(
            [gptq.search_scales(p, feedback.costs, self._scheme.group_size, dtype) for p in pieces]
        )
