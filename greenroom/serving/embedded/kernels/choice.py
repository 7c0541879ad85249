"""Which kernel a matrix gets: the fastest that this machine has, and that passes a trial on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom.quantization.codes import decode
from greenroom.quantization.schemes import Scheme
from greenroom.serving.embedded.kernels.exact import fits_in_half, half_product
from greenroom.serving.embedded.kernels.int4 import int4_product
from greenroom.serving.embedded.kernels.int8 import avx2_product, vnni_product
from greenroom.serving.embedded.kernels.stack import Product

logger = logging.getLogger(__name__)

_TRIAL_OUTPUTS = 64


@dataclass(frozen=True)
class Kernel:
    make: Callable[[Tensor, Tensor], Product]
    bits: int
    has_groups: bool
    # Without this CPU feature the kernel is absent, wrong, or slower than float32.
    needs: str
    # Of the trial's outputs, relative to their size.
    most_error: float


# The faster comes first.
KERNELS = (
    Kernel(vnni_product, bits=8, has_groups=False, needs="avx512_vnni", most_error=1e-3),
    Kernel(vnni_product, bits=8, has_groups=False, needs="avx_vnni", most_error=1e-3),
    Kernel(avx2_product, bits=8, has_groups=False, needs="avx2", most_error=1e-3),
    Kernel(int4_product, bits=4, has_groups=True, needs="avx2", most_error=1e-2),
)


def integer_product(packed: Tensor, scales: Tensor, scheme: Scheme) -> Product | None:
    def tried(kernel: Kernel, packed: Tensor, scales: Tensor) -> Product | None:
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
