"""Calibration, block by block: a pass of its text through the original weights, then GPTQ.

Where a block ends in down_proj, the text also passes through the weights rounded so far. How far that pass has
drifted from the first is then known, and down_proj takes back what it can of the drift before it is rounded.
"""

import functools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
# For each column per token. With less, a wide model would fit the noise of the calibration text.
_DRIFT_DAMPING = 3.0
# Up to here, down_proj's inputs are kept, which saves a third pass.
_TOKENS_KEPT = 32768


@dataclass(eq=False)
class Input:
    """What some projections read, with the lower half of its Hessian."""

    projections: list[TensorSpec]
    hessian: Tensor
    tokens: int = 0
    # The drift at the block's end, times this input, summed over tokens.
    drift: Tensor | None = None

    @property
    def reader(self) -> str:
        """One of the modules that read it, by its name in the block."""
        return families.name_in_block(self.projections[0].name).removesuffix(".weight")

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
        original = BlockwiseModel(source, sequences, device, fastest_dtype(device))
        self._original, self._quantized = original, original.twin()
        self._takes_back_drift = families.ends_in_down_proj(source.config)
        self.models = [original, self._quantized] if self._takes_back_drift else [original]
        self._source, self._scheme, self._device = source, scheme, device

    def take(self, segment: Segment, writer: ShardWriter) -> None:
        """Write the segment's projections. Segments must come in order."""
        for model in self.models:
            if not model.hidden:
                model.embed()
        projections = [self._source.tensors[name] for name in segment.writes if families.is_projection(name)]
        inputs = _inputs_of(projections, self._device)
        for spec in projections:
            require_finite(spec.name, self._source.read(spec.name, self._device))
        if segment.block is None or not self._original.has_block(segment.block):
            self._round_all(inputs, writer)
        elif self._takes_back_drift:
            with self._original.block(segment.block, segment.reads) as block:
                (down,) = (input_ for input_ in inputs if input_.reader == "mlp.down_proj")
                inputs.remove(down)
                _observe(self._original, segment.block, block, inputs)
                self._round_all(inputs, writer, block)
                self._round_down(down, segment.block, writer, block)
        else:
            with self._original.block(segment.block, segment.reads) as block:
                _observe(self._original, segment.block, block, inputs)
            self._round_all(inputs, writer)

    def _round_down(self, down: Input, number: int, writer: ShardWriter, block: nn.Module) -> None:
        """Also takes the quantized pass through the block, whose other projections are rounded by now."""
        original, quantized = self._original.hidden, self._quantized.hidden
        keeps = sum(hidden.shape[1] for hidden in original) <= _TOKENS_KEPT
        kept: dict[int, Tensor] = {}

        def run(sequence: int) -> tuple[dict[Input, Tensor], Tensor]:
            start = quantized[sequence]
            inputs = advance(sequence)[down]
            drift = original[sequence] - quantized[sequence]
            if keeps:
                kept[sequence] = inputs
            else:
                quantized[sequence] = start
            # Later norms divide by the hidden state's length, so that is what an error is measured against.
            weights = gptq.token_weights(original[sequence])
            return {down: (inputs * weights)[0]}, (drift * weights)[0]

        def finish(sequence: int) -> None:
            if keeps:
                quantized[sequence] = quantized[sequence] + kept.pop(sequence) @ change.T
            else:
                self._quantized.advance(number, sequence)

        weight = block.get_parameter(f"{down.reader}.weight")
        down.drift = torch.zeros_like(weight, dtype=torch.float32)
        with _watching(self._quantized, number, block, [down]) as advance:
            for sequences in _rounds(self._quantized):
                seen, drifts = zip(*across_cores(run, sequences, self._device), strict=True)
                down.drift += torch.cat(drifts).T @ torch.cat([each[down] for each in seen])
                _add(seen, [down], self._device)
        change = -weight
        self._round_all([down], writer, block)
        change += weight
        across_cores(finish, range(len(quantized)), self._device)

    def _round_all(self, inputs: list[Input], writer: ShardWriter, block: nn.Module | None = None) -> None:
        """The block, if there is one, is left with the rounded weights."""
        if unseen := [spec.name for input_ in inputs if not input_.tokens for spec in input_.projections]:
            logger.info(
                "No calibration token reached %s and %d more, so they are rounded plainly",
                unseen[0],
                len(unseen) - 1,
            )
        across_cores(functools.partial(self._round, writer, block), list(self._batches(inputs)), self._device)

    def _batches(self, inputs: list[Input]) -> Iterator[list[Input]]:
        """Inputs whose weights have one shape, as a mixture's experts do. The widest come first."""
        alike = defaultdict(list)
        for input_ in inputs:
            alike[len(input_.hessian), sum(spec.rows for spec in input_.projections)].append(input_)
        for (columns, rows), same in sorted(alike.items(), reverse=True):
            size = max(1, _PIECES_IN_A_BATCH * piece_elements(self._device) // (columns * max(rows, columns)))
            yield from (same[start : start + size] for start in range(0, len(same), size))

    def _round(self, writer: ShardWriter, block: nn.Module | None, batch: list[Input]) -> None:
        weights = [self._target(input_) for input_ in batch]
        feedbacks = [input_.feedback() for input_ in batch]
        scales = [self._scales(*each) for each in zip(batch, weights, feedbacks, strict=True)]
        codes = gptq.round_columns(weights, scales, feedbacks)
        for input_, rounded, scale in zip(batch, codes, scales, strict=True):
            rows = [spec.rows for spec in input_.projections]
            parts = zip(input_.projections, rounded.split(rows), scale.split(rows), strict=True)
            for spec, part, its_scale in parts:
                packed = rounding.pack_nibbles(part)
                write_weight(writer, spec, self._scheme, packed, its_scale.to(DTYPES[spec.dtype]))
                if block is not None:
                    decoded = rounding.decode(packed, its_scale, self._scheme)
                    block.get_parameter(families.name_in_block(spec.name)).copy_(decoded)

    def _target(self, input_: Input) -> Tensor:
        """The weights that the codes should come close to."""
        weight = torch.cat(
            [self._source.read(spec.name, self._device).float() for spec in input_.projections]
        )
        if input_.drift is not None:
            damping = _DRIFT_DAMPING * len(input_.hessian) / input_.tokens
            weight += gptq.regress(input_.hessian, input_.drift, damping)
        return weight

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

    def run(sequence: int) -> dict[Input, Tensor]:
        seen = advance(sequence).items()
        return {input_: (values * gptq.token_weights(values)).flatten(end_dim=-2) for input_, values in seen}

    with _watching(model, number, block, inputs) as advance:
        for sequences in _rounds(model):
            _add(across_cores(run, sequences, device), inputs, device)


@contextmanager
def _watching(
    model: BlockwiseModel, number: int, block: nn.Module, inputs: list[Input]
) -> Iterator[Callable[[int], dict[Input, Tensor]]]:
    """Gives a function that takes a sequence through the block, and returns its values at these inputs."""
    this_thread = threading.local()

    def note(input_: Input, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        this_thread.seen[input_] = arguments[0]

    def advance(sequence: int) -> dict[Input, Tensor]:
        seen: dict[Input, Tensor] = {}
        this_thread.seen = seen
        model.advance(number, sequence)
        return seen

    hooks = [
        block.get_submodule(input_.reader).register_forward_pre_hook(functools.partial(note, input_))
        for input_ in inputs
    ]
    yield advance
    for hook in hooks:
        hook.remove()


def _add(seen: Sequence[dict[Input, Tensor]], inputs: list[Input], device: torch.device) -> None:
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


def _rounds(model: BlockwiseModel) -> Iterator[list[int]]:
    lengths = [hidden.shape[1] for hidden in model.hidden]
    sequences, tokens = [], 0
    for sequence in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        sequences.append(sequence)
        tokens += lengths[sequence]
        if tokens >= _TOKENS_AT_ONCE:
            yield sequences
            sequences, tokens = [], 0
    if sequences:
        yield sequences
