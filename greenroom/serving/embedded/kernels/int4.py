"""4-bit weights with a scale for each group of columns, on torch's kernel, which computes from bfloat16."""

import torch
from torch import Tensor

from greenroom.serving.embedded.kernels.stack import Product


def int4_product(packed: Tensor, scales: Tensor) -> Product:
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
