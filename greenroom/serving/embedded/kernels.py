"""Matrix products on weights of 4, 8 and 16 bits, the choice among them, and the cores that they run on.

A matrix gets the fastest kernel that this machine has, and that passes a trial on it.

With 8-bit weights, rounding the input to 8 bits too would change replies. So each row is written as two digits,
which go through one integer product as separate rows. With few rows the cost is reading the weights, so the
second digit is nearly free.
"""

import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn.functional import linear

from greenroom.quantization.plan import Scheme
from greenroom.quantization.rounding import decode

logger = logging.getLogger(__name__)

# Multiplies rows by a matrix that it holds in a form of its own.
Product = Callable[[Tensor], Tensor]

_TRIAL_OUTPUTS = 64
# A CPU multiplies by what it has just decoded while that is still in its cache.
_WEIGHTS_AT_A_TIME = {"cpu": 2**19, "cuda": 2**26}
# What float16 may take from a weight: the spacing of its smallest numbers.
_HALF_SPACING = 2.0**-24
# The largest 16-bit number whose high byte stays in range after rounding.
_LARGEST_OF_TWO_BYTES = 127 * 256
# Tensors, because torch would wrap a plain number in a new one at each call.
_SIGN_BIT = torch.tensor(128, dtype=torch.uint8)
_HALF_A_BYTE, _BITS_IN_A_BYTE = torch.tensor([128, 8], dtype=torch.int16)
_TINY = torch.tensor(1e-30)
# The system counts in hundredths of a second.
_SECONDS_BETWEEN_READINGS = 0.25
_SECONDS_BETWEEN_CLAIMS = 10
# Others may use this much of a core that we use too, before we would be faster without it.
_SHARED_PART_OF_A_CORE = 0.4


class Stack:
    """Layers that read the same input, stacked so that it is converted and multiplied once."""

    def __init__(self, product: Product, widths: Sequence[int]) -> None:
        self.product = product
        self._widths = list(widths)
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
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
    def __init__(
        self, stack: Stack, index: int, bias: Tensor | None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.stack = stack
        # Some model code asks the weight for the dtype to cast its input to.
        self.weight = torch.empty(0, dtype=dtype)
        self._index = index
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.stack.part(self._index, inputs)
        return output if self._bias is None else output + self._bias


def decoding_product(packed: Tensor, scales: Tensor, scheme: Scheme) -> Product:
    """Decodes the weights for each product. It needs no kernel, and suits any device."""
    columns = packed.shape[1] * 32 // scheme.bits
    height = max(1, _WEIGHTS_AT_A_TIME[packed.device.type] // columns)
    blocks = list(zip(packed.split(height), scales.split(height), strict=True))
    return lambda rows: torch.cat(
        [linear(rows, decode(*block, scheme).to(rows.dtype)) for block in blocks], 1
    )


def fits_in_half(weight: Tensor) -> bool:
    return all((block.half().float() - block).abs().max() <= _HALF_SPACING for block in weight.split(256))


def half_product(weight: Tensor) -> Product:
    """Holds float16 and computes in float32, on FBGEMM. With few rows, reading half as much takes half as long."""
    prepared = torch.ops.quantized.linear_prepack_fp16(weight, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda rows: multiply(rows, prepared)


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


def int4_product(packed: Tensor, scales: Tensor) -> Product:
    """A scale for each group of columns, on torch's kernel, which computes from bfloat16."""
    # Eight codes to an int32, the first in the lowest bits, each with 8 added, as the kernel has them too.
    pairs = packed.view(torch.uint8)
    codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1).int()
    group_size = codes.shape[1] // scales.shape[1]
    prepared = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales_and_zeros = torch.stack((scales.T, torch.zeros_like(scales.T)), dim=-1).bfloat16().contiguous()

    def product(rows: Tensor) -> Tensor:
        inputs = rows.bfloat16().contiguous()
        return torch._weight_int4pack_mm_for_cpu(inputs, prepared, group_size, scales_and_zeros)

    return product


def _codes(packed: Tensor) -> Tensor:
    """Four to an int32, lowest byte first, each stored with 128 added."""
    return (packed.view(torch.uint8) ^ 128).view(torch.int8)


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).add_(_TINY)


@dataclass(frozen=True)
class _Kernel:
    make: Callable[[Tensor, Tensor], Product]
    bits: int
    has_groups: bool
    # Without this CPU feature the kernel is absent, wrong, or slower than float32.
    needs: str
    # Of the trial's outputs, relative to their size.
    most_error: float


# The faster comes first.
KERNELS = (
    _Kernel(vnni_product, bits=8, has_groups=False, needs="avx512_vnni", most_error=1e-3),
    _Kernel(vnni_product, bits=8, has_groups=False, needs="avx_vnni", most_error=1e-3),
    _Kernel(avx2_product, bits=8, has_groups=False, needs="avx2", most_error=1e-3),
    _Kernel(int4_product, bits=4, has_groups=True, needs="avx2", most_error=1e-2),
)


def integer_product(packed: Tensor, scales: Tensor, scheme: Scheme) -> Product | None:
    def tried(kernel: _Kernel, packed: Tensor, scales: Tensor) -> Product | None:
        first_rows = decode(packed[:_TRIAL_OUTPUTS], scales[:_TRIAL_OUTPUTS].float(), scheme)
        return _tried(kernel.make, (packed, scales), first_rows, kernel.most_error)

    # A kernel that overflows can pass on real weights, few of which are large.
    # The shift makes each word all zeros or all ones, which are the lowest and the highest codes.
    extremes = packed[:_TRIAL_OUTPUTS] >> 31, scales[:_TRIAL_OUTPUTS]
    for kernel in KERNELS:
        suits = (kernel.bits, kernel.has_groups) == (scheme.bits, bool(scheme.group_size))
        is_sound = suits and _has(kernel.needs, packed) and tried(kernel, *extremes)
        if is_sound and (product := tried(kernel, packed, scales)):
            return product
    return None


def float_product(weight: Tensor) -> Product | None:
    """For weights that were stored in 16 bits, and that a CPU would widen to 32."""
    if weight.dtype == torch.float32 and _has("avx2", weight) and fits_in_half(weight):
        return _tried(half_product, (weight,), weight[:_TRIAL_OUTPUTS], most_error=1e-4)
    return None


def _has(feature: str, weight: Tensor) -> bool:
    return weight.is_cpu and bool(torch.cpu.get_capabilities().get(feature))


def _tried(
    make: Callable[..., Product], stored: tuple[Tensor, ...], first_rows: Tensor, most_error: float
) -> Product | None:
    """These kernels are private to torch: one may vanish or change in a release, or refuse a shape."""
    rows = torch.randn(2, first_rows.shape[1], generator=torch.Generator().manual_seed(0))
    try:
        product = make(*stored)
        found = product(rows)[:, : len(first_rows)]
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.debug("%s cannot be used: %s", make.__name__, error)
        return None
    expected = rows @ first_rows.T
    return product if (found - expected).norm() <= most_error * expected.norm() else None


def lay_out_for_inference(model: torch.nn.Module) -> None:
    """Store float32 matrices column by column. The values stay; a product with 8 rows takes half the time."""
    model.eval().requires_grad_(False)
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.weight.data = module.weight.data.T.contiguous().T


class CoreShare:
    """How many threads to compute on: one for each core that other processes leave free.

    OpenMP's threads spin until all have ended each operation. So one thread that waits for a core holds up the
    rest, and one too many is several times as slow as one too few.
    """

    def __init__(self, most: int) -> None:
        self._most = self._threads = most
        self._reading, self._claimed_at = _read_cores(), -math.inf

    def threads(self) -> int:
        if self._most == 1 or time.monotonic() - self._reading.time < _SECONDS_BETWEEN_READINGS:
            return self._threads
        before, now = self._reading, _read_cores()
        used_by_others = (now.busy_with_others - before.busy_with_others) / (now.time - before.time)
        free = math.floor(now.cores - used_by_others + _SHARED_PART_OF_A_CORE)
        # Another service that had every core gives some up only when it finds them taken.
        if free < self._most // 2 and now.time - self._claimed_at >= _SECONDS_BETWEEN_CLAIMS:
            free, self._claimed_at = self._most // 2, now.time
        self._reading, self._threads = now, min(max(free, 1), self._most)
        return self._threads


class _CoreReading(NamedTuple):
    time: float
    # Those that this process may run on, and the seconds that they have spent on other processes.
    cores: int
    busy_with_others: float


def _read_cores() -> _CoreReading:
    every = dict(enumerate(psutil.cpu_times(percpu=True)))
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else set(every)
    # A container may be shown only its own cores, numbered from 0.
    ours = [every[core] for core in allowed] if allowed <= every.keys() else list(every.values())
    busy = sum(core.user + core.nice + core.system for core in ours)
    return _CoreReading(time.monotonic(), len(ours), busy - time.process_time())


# Made once, since a model that is loaded again would inherit the threads that the last one had come down to.
_CORES = CoreShare(torch.get_num_threads())


def use_free_cores() -> None:
    """Sets the calling thread's number of threads, for the next fraction of a second of work."""
    if (threads := _CORES.threads()) != torch.get_num_threads():
        torch.set_num_threads(threads)
