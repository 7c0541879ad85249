"""Putting a loaded model's linear layers on the kernels that suit their weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import psutil
import torch
from compressed_tensors.compressors.base import decompress_module  # type: ignore[import-untyped]
from torch import Tensor
from transformers import PreTrainedModel

from greenroom.quantization.schemes import Scheme
from greenroom.serving.embedded.kernels.audition import audition
from greenroom.serving.embedded.kernels.choice import can_take_one_digit, float_product, integer_product
from greenroom.serving.embedded.kernels.exact import decoding_product
from greenroom.serving.embedded.kernels.mixing import Packed
from greenroom.serving.embedded.kernels.stack import Product, Stack, StackedLinear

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
# A smaller model spends its time outside its products.
_FEWEST_WEIGHTS_TO_AUDITION = 2**24


@torch.no_grad()
def put_on_kernels(model: PreTrainedModel, *, exact: bool, sample: Sequence[int] = ()) -> None:
    """Given a `sample` of text, 8-bit layers audition for their fastest products."""
    has_room = _has_room_to_decompress(model)
    may_audition = bool(sample) and not exact and _quantized_weights(model) >= _FEWEST_WEIGHTS_TO_AUDITION
    packed: dict[Stack, Packed] = {}
    heads: dict[Stack, Tensor] = {}
    for (_, name, _, scheme), names in _siblings(model).items():
        layers: list[Any] = [model.get_submodule(each) for each in names]
        if scheme is None:
            if product := float_product(weight := _joined(layers, "weight")):
                stack = _stack(model, names, product)
                if name == "lm_head":
                    heads[stack] = weight
            continue
        stored = _joined(layers, "weight_packed"), _joined(layers, "weight_scale")
        if may_audition and can_take_one_digit(stored[0], scheme):
            packed[_stack(model, names, decoding_product(*stored, scheme))] = Packed(*stored)
        elif not exact and (product := integer_product(*stored, scheme)):
            _stack(model, names, product)
        elif not has_room:  # Decompressing once is faster than decoding for each product.
            _stack(model, names, decoding_product(*stored, scheme))
    _decompress_the_rest(model)
    if packed:
        for stack in packed.keys() - audition(model, {**packed, **heads}, sample):
            weights = packed.pop(stack)
            stack.product = integer_product(weights.codes, weights.scales, Scheme(8)) or stack.product


def _joined(layers: list[Any], name: str) -> Tensor:
    first, *others = tensors = [getattr(layer, name) for layer in layers]
    joined: Tensor = torch.cat(tensors) if others else first
    return joined


def _stack(model: PreTrainedModel, names: list[str], product: Product) -> Stack:
    layers: list[Any] = [model.get_submodule(name) for name in names]
    stack = Stack(product, [layer.out_features for layer in layers])
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        model.set_submodule(name, StackedLinear(stack, index, layer.bias))
    return stack


def _decompress_the_rest(model: PreTrainedModel) -> None:
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        for layer in model.modules():
            if declared := cast(Any, getattr(layer, "quantization_scheme", None)):
                decompress_module(layer, leave_decompressed=declared.input_activations is not None)
        compressor.remove_decompression_hook(model)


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


def _quantized_weights(model: PreTrainedModel) -> int:
    packed: list[Any] = [layer for layer in model.modules() if _packed_scheme(layer)]
    return sum(layer.in_features * layer.out_features for layer in packed)


def _has_room_to_decompress(model: PreTrainedModel) -> bool:
    """The other half of the free memory is left for keys and values, and for other work."""
    needed = _quantized_weights(model) * model.dtype.itemsize
    is_cuda = model.device.type == "cuda"
    free = torch.cuda.mem_get_info(model.device)[0] if is_cuda else psutil.virtual_memory().available
    return bool(needed < free / 2)
