"""Making a compressed-tensors model ready to run, on integer kernels where they pay."""

from typing import Any, cast

import torch
from compressed_tensors.compressors.base import decompress_module  # type: ignore[import-untyped]
from transformers import PreTrainedModel

from greenroom.serving.embedded.int8 import Int8Linear, Int8Product

# Layers that read the same input as a sibling, by that sibling's name.
_READS_LIKE = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def prepare_layers(model: PreTrainedModel) -> None:
    """Give each quantized layer an integer kernel, or else decompress it as transformers would."""
    # Without VNNI, torch multiplies integers in a plain loop.
    fast = model.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_vnni")
    siblings: dict[tuple[str, str, int], list[str]] = {}
    for name, layer in model.named_modules():
        scheme = getattr(layer, "quantization_scheme", None)
        if scheme is None:
            continue
        if fast and model.dtype == torch.float32 and _is_plain_int8(layer, scheme):
            parent, _, own = name.rpartition(".")
            siblings.setdefault((parent, _READS_LIKE.get(own, own), layer.in_features), []).append(name)
        else:
            decompress_module(layer, leave_decompressed=scheme.input_activations is not None)
    for names in siblings.values():
        _replace_with_int8(model, names)
    cast(Any, model.hf_quantizer).compressor.remove_decompression_hook(model)


def _is_plain_int8(layer: torch.nn.Module, scheme: Any) -> bool:
    weights = scheme.weights
    return (
        isinstance(layer, torch.nn.Linear)
        and hasattr(layer, "weight_packed")
        and layer.in_features % 4 == 0
        and scheme.input_activations is None
        and (weights.type, weights.num_bits, weights.strategy) == ("int", 8, "channel")
        and weights.symmetric
    )


def _replace_with_int8(model: PreTrainedModel, names: list[str]) -> None:
    layers: list[Any] = [model.get_submodule(name) for name in names]
    # Four codes to an int32, lowest byte first, each stored with 128 added.
    codes = [(layer.weight_packed.view(torch.uint8) ^ 128).view(torch.int8) for layer in layers]
    product = Int8Product(codes, [layer.weight_scale.detach() for layer in layers])
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        model.set_submodule(name, Int8Linear(product, index, layer.bias))
