"""Products whose input can be rounded to 8 bits, at half the work of two digits.

A few columns of a model's activations are far larger than the rest, which rounding would then erase. So the
columns are first balanced against the weights' (as in SmoothQuant), and then rotated in blocks by a Hadamard
matrix (as in QuaRot), which spreads what is left of the outliers. The weights get the inverse, and are rounded again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from greenroom.quantization.codes import decode
from greenroom.quantization.schemes import Scheme
from greenroom.serving.embedded.kernels.stack import Product

_BLOCK_COLUMNS = 64
_WEIGHTS_AT_A_TIME = 2**17
_SAMPLED_ROWS = 256
# A column that was quiet in the sample may not stay so, and counts as at least this share of the mean.
_QUIETEST = 0.1


@dataclass(frozen=True)
class Packed:
    """8-bit weights as they are stored. A slice gives those rows' values, as that of a tensor does."""

    codes: Tensor
    scales: Tensor

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> Tensor:
        return decode(self.codes[rows], self.scales[rows].float(), Scheme(8))


Weights = Packed | Tensor


def energy(rows: Tensor) -> Tensor:
    """Each column's mean share of a row's squared length. The shares have a floor."""
    shares = torch.nn.functional.normalize(rows.float(), dim=1).square().mean(0)
    return shares + _QUIETEST / len(shares)


def mixed_product(
    weights: Weights, input_energy: Tensor, one_digit: Callable[[Tensor, Tensor], Product]
) -> Product:
    columns = len(input_energy)
    width = math.gcd(columns, _BLOCK_COLUMNS)
    rotation = _hadamard(width)

    def mix(rows: Tensor, factors: Tensor) -> Tensor:
        return torch.mm((rows * factors).reshape(-1, width), rotation).view(-1, columns)

    # Random signs keep an input with a constant part from gathering in one column.
    signs = torch.randint(2, (columns,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    # Rounding either side errs in proportion to the lengths of both rows, whose product this makes smallest.
    factors = signs * (energy(weights[:: 1 + len(weights) // _SAMPLED_ROWS]) / input_energy) ** 0.25
    height = max(1, _WEIGHTS_AT_A_TIME // columns)
    blocks = [_round(mix(weights[top : top + height], 1 / factors)) for top in range(0, len(weights), height)]
    product = one_digit(*map(torch.cat, zip(*blocks, strict=True)))
    return lambda rows: product(mix(rows, factors))


def _round(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1, keepdim=True).clamp_min_(1e-30).div_(127)
    return weight.div_(scales).round_().char(), scales


@cache
def _hadamard(size: int) -> Tensor:
    """Its own inverse. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(size // 2))
