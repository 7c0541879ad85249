"""8-bit weights with a scale for each row, on the CPU's integer kernels.

These take an input of one 8-bit digit, which is too coarse unless it has been mixed (see mixing.py). Any other
input is written as two digits, which go through one integer product as separate rows.

Without AVX-512 VNNI, torch multiplies the `vnni` kind in a plain loop. The `avx2` kind is FBGEMM's, and has
digits of 7 bits: AVX2 adds pairs of products in 16 bits, which an 8th bit overflows.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from greenroom.serving.embedded.kernels.stack import Product


def vnni_one_digit(codes: Tensor, scales: Tensor) -> Product:
    codes, scales = codes.T, scales.flatten().float()

    def product(rows: Tensor) -> Tensor:
        step = _largest(rows).div_(127)
        return torch._int_mm(rows.div(step).round_().char(), codes).float().mul_(step).mul_(scales)

    return product


def vnni_two_digits(packed: Tensor, scales: Tensor) -> Product:
    codes, scales = _codes(packed).T, scales.flatten().float()

    def product(rows: Tensor) -> Tensor:
        rows = rows.float()
        # The largest 16-bit number whose high byte stays in range after rounding.
        step = _largest(rows).div_(127 * 256)
        whole = rows.div(step).short()
        # The cast keeps the low byte, as a signed number; adding 128 rounds the high byte to match.
        digits = torch.cat([(whole + 128) >> 8, whole]).char()
        by_high, by_low = torch._int_mm(digits, codes).float().chunk(2)
        return by_low.add_(by_high, alpha=256).mul_(step).mul_(scales)

    return product


def avx2_one_digit(codes: Tensor, scales: Tensor) -> Product:
    multiply = _on_fbgemm(codes, scales)

    def product(rows: Tensor) -> Tensor:
        largest = _largest(rows)
        return multiply(rows / largest, 1 / 63).mul_(largest)

    return product


def avx2_two_digits(packed: Tensor, scales: Tensor) -> Product:
    multiply = _on_fbgemm(_codes(packed), scales)

    def product(rows: Tensor) -> Tensor:
        rows = rows.float()
        step = _largest(rows).div_(63)
        scaled = rows / step
        high = scaled.round()
        by_high, by_low = multiply(torch.cat([high, scaled.sub_(high).mul_(126)]), 1.0).chunk(2)
        return torch.add(by_high, by_low, alpha=1 / 126).mul_(step)

    return product


def _on_fbgemm(codes: Tensor, scales: Tensor) -> Callable[[Tensor, float], Tensor]:
    """Takes rows, and the step to which the kernel rounds them. None may be more than 63 steps from zero."""
    scales = scales.flatten().double()
    # torch means to drop this kind of tensor. When it does, the trial fails and the next kernel is taken.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        weight = torch._make_per_channel_quantized_tensor(codes, scales, (scales * 0).long(), 0)
    prepared = torch.ops.quantized.linear_prepack(weight, None)
    # The wrapper around it searches the arguments in Python at each call.
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op
    return lambda rows, step: multiply(rows, step, 64, prepared)


def _codes(packed: Tensor) -> Tensor:
    """Four to an int32, lowest byte first, each stored with 128 added."""
    return (packed.view(torch.uint8) ^ 128).view(torch.int8)


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_min_(1e-30)
