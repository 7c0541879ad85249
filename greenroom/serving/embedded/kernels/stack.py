"""Layers that read the same input, stacked so that it is converted and multiplied once."""

from collections.abc import Callable, Sequence

import torch

# Multiplies rows by a matrix that it holds in a form of its own.
Product = Callable[[torch.Tensor], torch.Tensor]


class Stack:
    def __init__(self, product: Product, widths: Sequence[int]) -> None:
        self.product = product
        self._widths = list(widths)
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def part(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._input or index not in self._unclaimed:
            rows = self.product(inputs.flatten(0, -2))
            whole = rows.view(*inputs.shape[:-1], -1).to(inputs.dtype)
            if len(self._widths) == 1:
                return whole
            self._unclaimed = dict(enumerate(whole.split_with_sizes(self._widths, -1)))
        output = self._unclaimed.pop(index)
        self._input = inputs if self._unclaimed else None
        return output


class StackedLinear(torch.nn.Module):
    def __init__(self, stack: Stack, index: int, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.stack = stack
        self._index = index
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        output = self.stack.part(self._index, inputs)
        return output if self._bias is None else output + self._bias
