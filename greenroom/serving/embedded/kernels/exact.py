"""Products that compute what transformers would, from weights that take less room than there."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from greenroom.quantization.codes import decode
from greenroom.quantization.schemes import Scheme
from greenroom.serving.embedded.kernels.stack import Product

# A CPU multiplies by what it has just decoded while that is still in its cache.
_WEIGHTS_AT_A_TIME = {"cpu": 2**19, "cuda": 2**26}
# What float16 may take from a weight: the spacing of its smallest numbers.
_HALF_SPACING = 2.0**-24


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
