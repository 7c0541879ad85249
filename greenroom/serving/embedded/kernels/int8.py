"""8-bit weights with a scale for each row, on the CPU's integer kernels.

Rounding the input to 8 bits too would change replies. So each row is written as two digits, which go
through one integer product as separate rows. With few rows the cost is reading the weights, so the
second digit is nearly free.
"""

import warnings

import torch
from torch import Tensor

from greenroom.serving.embedded.kernels.stack import Product

# The largest 16-bit number whose high byte stays in range after rounding.
_LARGEST_OF_TWO_BYTES = 127 * 256
# Tensors, because torch would wrap a plain number in a new one at each call.
_SIGN_BIT = torch.tensor(128, dtype=torch.uint8)
_HALF_A_BYTE, _BITS_IN_A_BYTE = torch.tensor([128, 8], dtype=torch.int16)
_TINY = torch.tensor(1e-30)


def vnni_product(packed: Tensor, scales: Tensor) -> Product:
    """Two digits of 8 bits, on oneDNN. `torch._int_mm` rearranges the weights at each call, and takes twice as long."""
    weight = torch.ops.onednn.qlinear_prepack(_codes(packed), None)
    scales = scales.flatten().float() / _LARGEST_OF_TWO_BYTES
    zeros = torch.zeros_like(scales, dtype=torch.long)
    multiply = torch.ops.onednn.qlinear_pointwise.default
    largest = torch.tensor(float(_LARGEST_OF_TWO_BYTES))
    plain_output: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")

    def product(rows: Tensor) -> Tensor:
        rows = rows.float()
        peaks = _peaks(rows)
        whole = rows.mul(largest / peaks).short()
        # The cast keeps the low byte, as a signed number; adding 128 rounds the high byte to match.
        digits = torch.cat([(whole + _HALF_A_BYTE).bitwise_right_shift_(_BITS_IN_A_BYTE), whole]).byte()
        # Signed digits would go to a plain loop, a thousand times slower.
        unsigned = digits.bitwise_xor_(_SIGN_BIT)
        by_high, by_low = multiply(unsigned, 1.0, 128, weight, scales, zeros, *plain_output).chunk(2)
        return torch.add(by_low, by_high, alpha=256).mul_(peaks)

    return product


def avx2_product(packed: Tensor, scales: Tensor) -> Product:
    """Two digits of 7 bits, on FBGEMM. AVX2 adds pairs of products in 16 bits, which an 8th bit overflows."""
    scales = scales.flatten().double()
    # torch means to drop this kind of tensor. When it does, the trial fails and the next kernel is taken.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        weight = torch._make_per_channel_quantized_tensor(_codes(packed), scales, (scales * 0).long(), 0)
    prepared = torch.ops.quantized.linear_prepack(weight, None)
    # The wrapper around it searches the arguments in Python at each call.
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op

    def product(rows: Tensor) -> Tensor:
        rows = rows.float()
        step = _peaks(rows).div_(63)
        scaled = rows / step
        high = scaled.round()
        # The kernel rounds the low digit, and adds 64 to both.
        digits = torch.cat([high, scaled.sub_(high).mul_(126)])
        by_high, by_low = multiply(digits, 1.0, 64, prepared).chunk(2)
        return torch.add(by_high, by_low, alpha=1 / 126).mul_(step)

    return product


def _codes(packed: Tensor) -> Tensor:
    """Four to an int32, lowest byte first, each stored with 128 added."""
    return (packed.view(torch.uint8) ^ 128).view(torch.int8)


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).add_(_TINY)
