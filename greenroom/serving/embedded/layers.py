"""Putting a loaded model's linear layers on the kernels that suit their weights."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import psutil
import torch
from compressed_tensors.compressors.base import decompress_module  # type: ignore[import-untyped]
from torch import Tensor
from transformers import PreTrainedModel

from greenroom.quantization.plan import Scheme
from greenroom.quantization.rounding import decode
from greenroom.serving.embedded.kernels import (
    Product,
    Stack,
    StackedLinear,
    avx2_product,
    decoding_product,
    fits_in_half,
    half_product,
    int4_product,
    vnni_product,
)

logger = logging.getLogger(__name__)


# Layers that read the same input as a sibling, by that sibling's name.
_READS_LIKE = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
# Model code only calls these. It may reach into the weights of others.
_ONLY_CALLED = {
    *_READS_LIKE,
    "q_proj",
    "qkv_proj",
    "o_proj",
    "gate_proj",
    "gate_up_proj",
    "down_proj",
    "lm_head",
}


_TRIAL_OUTPUTS = 64


@torch.no_grad()
def put_on_kernels(model: PreTrainedModel, *, exact: bool) -> None:
    has_room = _has_room_to_decompress(model)
    for (*_, scheme), names in _siblings(model).items():
        layers: list[Any] = [model.get_submodule(name) for name in names]
        if product := _product(layers, scheme, exact=exact, has_room=has_room):
            stack = Stack(product, [layer.out_features for layer in layers])
            for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
                model.set_submodule(name, StackedLinear(stack, index, layer.bias))
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        for layer in model.modules():
            if declared := cast(Any, getattr(layer, "quantization_scheme", None)):
                decompress_module(layer, leave_decompressed=declared.input_activations is not None)
        compressor.remove_decompression_hook(model)


def _product(layers: list[Any], scheme: Scheme | None, *, exact: bool, has_room: bool) -> Product | None:
    if scheme is None:
        return float_product(
            torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
        )
    packed = torch.cat([layer.weight_packed for layer in layers])
    scales = torch.cat([layer.weight_scale for layer in layers])
    if not exact and (product := integer_product(packed, scales, scheme)):
        return product
    # Decompressing once is faster than decoding for each product.
    return None if has_room else decoding_product(packed, scales, scheme)


def _siblings(model: PreTrainedModel) -> dict[tuple[str, str, int, Scheme | None], list[str]]:
    """The names of the layers that can be stacked. The scheme is None for weights that are not quantized."""
    siblings = defaultdict(list)
    for name, layer in model.named_modules():
        parent, _, own = name.rpartition(".")
        if isinstance(layer, torch.nn.Linear):
            is_plain = type(layer) is torch.nn.Linear and not hasattr(layer, "quantization_scheme")
            if (scheme := _packed_scheme(layer)) or (is_plain and own in _ONLY_CALLED):
                siblings[parent, _READS_LIKE.get(own, own), layer.in_features, scheme].append(name)
    return siblings


def _packed_scheme(layer: Any) -> Scheme | None:
    """Its scheme, if it is packed as our quantizer packs. Others' artifacts can have more in them."""
    if not hasattr(layer, "weight_packed") or layer.quantization_scheme.input_activations:
        return None
    weights = layer.quantization_scheme.weights
    is_ours = (
        (weights.type, weights.symmetric) == ("int", True)
        and weights.num_bits in (4, 8)
        and weights.strategy in ("channel", "group")
        and layer.in_features % 8 == 0
        and getattr(layer, "weight_g_idx", None) is None
    )
    return (
        Scheme(weights.num_bits, weights.group_size if weights.strategy == "group" else None)
        if is_ours
        else None
    )


def _has_room_to_decompress(model: PreTrainedModel) -> bool:
    """The other half of the free memory is left for keys and values, and for other work."""
    packed: list[Any] = [layer for layer in model.modules() if _packed_scheme(layer)]
    needed = sum(layer.in_features * layer.out_features for layer in packed) * model.dtype.itemsize
    is_cuda = model.device.type == "cuda"
    free = torch.cuda.mem_get_info(model.device)[0] if is_cuda else psutil.virtual_memory().available
    return bool(needed < free / 2)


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
