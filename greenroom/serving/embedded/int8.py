"""Linear layers whose 8-bit weights stay 8-bit, on the CPU's integer kernel.

Rounding the input to 8 bits too would change replies. So it is cut to 16 bits, and its high and low
bytes go through one integer product as separate rows. With few rows the cost is reading the weights,
so the second byte is nearly free.
"""

from collections.abc import Sequence

import torch

# The largest 16-bit number whose high byte stays in range after rounding.
_LARGEST = 127 * 256


class Int8Product:
    """The weights of layers that read the same input, stacked so that it is converted and multiplied once."""

    def __init__(self, codes: Sequence[torch.Tensor], scales: Sequence[torch.Tensor]) -> None:
        self._codes = torch.cat(list(codes)).T
        self._scales = torch.cat(list(scales)).flatten().float()
        self._widths = [len(part) for part in codes]
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def part(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._input or index not in self._unclaimed:
            self._unclaimed = dict(enumerate(self._multiply(inputs).split_with_sizes(self._widths, -1)))
        output = self._unclaimed.pop(index)
        self._input = inputs if self._unclaimed else None
        return output

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        step = rows.abs().amax(1, keepdim=True).clamp_min_(1e-30).div_(_LARGEST)
        whole = rows.div(step).short()
        # The cast keeps the low byte, as a signed number; adding 128 rounds the high byte to match.
        digits = torch.cat([(whole + 128) >> 8, whole]).char()
        by_high, by_low = torch._int_mm(digits, self._codes).float().chunk(2)
        output = by_low.add_(by_high, alpha=256).mul_(step).mul_(self._scales)
        return output.view(*inputs.shape[:-1], -1)


class Int8Linear(torch.nn.Module):
    def __init__(self, product: Int8Product, index: int, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._product = product
        self._index = index
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        output = self._product.part(self._index, inputs)
        return output if self._bias is None else output + self._bias
