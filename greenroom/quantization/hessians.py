"""Watching what a block's projections read while the calibration text goes through it."""

import functools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from greenroom.quantization import families, gptq
from greenroom.quantization.blockwise import BlockwiseModel
from greenroom.quantization.headers import TensorSpec
from greenroom.quantization.workers import across_cores

logger = logging.getLogger(__name__)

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


def inputs_of(projections: Iterable[TensorSpec], device: torch.device) -> list[Input]:
    readers = defaultdict(list)
    for spec in projections:
        readers[families.input_of(spec.name), spec.shape[1]].append(spec)
    return [Input(specs, torch.zeros(width, width, device=device)) for (_, width), specs in readers.items()]


def watch(model: BlockwiseModel, number: int, block: nn.Module, inputs: list[Input]) -> None:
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
