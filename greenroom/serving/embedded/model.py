"""Loading a model folder for inference, with its linear layers on the kernels that suit their weights."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from greenroom.checkpoints.architectures import auto_class, overflows_float16
from greenroom.checkpoints.headers import weight_bytes
from greenroom.errors import BadInputError
from greenroom.quantization.plan import Scheme
from greenroom.serving.embedded import kernels
from greenroom.system.devices import fastest_dtype

# Up to this size float32 is affordable, and with it batching does not change a greedy reply.
_SMALL_MODEL_BYTES = 512 * 2**20
# Layers that read the same input as a sibling, by that sibling's name.
_READS_LIKE = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_STACKED = {*_READS_LIKE, *_READS_LIKE.values()}
# Model code only calls these. It may reach into the weights of others.
_ONLY_CALLED = _STACKED | {"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerBase
    size: int
    end_tokens: frozenset[int]
    special_tokens: dict[int, str]


def load_model(folder: Path, device: torch.device, *, exact: bool = False) -> PreTrainedModel:
    """`exact` leaves out the kernels that round their input."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    result: Any = auto_class(config.model_type).from_pretrained(
        folder,
        config=config,
        dtype=_dtype(folder, device, config),
        # The repo does not get to pick attention code, and its sampling defaults are never used.
        attn_implementation=None,
        generation_config=GenerationConfig(),
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    model, report = result
    if missing := sorted(report["missing_keys"]):
        raise BadInputError(
            f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
            "Serve a complete causal language model."
        )
    loaded: PreTrainedModel = model.to(device)
    _put_on_kernels(loaded, exact=exact)
    kernels.lay_out_for_inference(loaded)
    return loaded


def read_vocabulary(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    config = model.config.get_text_config()
    declared = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    if (path := folder / "generation_config.json").exists():
        declared.append(json.loads(path.read_bytes()).get("eos_token_id"))
    ends = {token for ids in declared for token in (ids if isinstance(ids, list) else [ids])}
    return Vocabulary(
        tokenizer,
        config.vocab_size,
        end_tokens=frozenset(token for token in ends if token is not None and 0 <= token < config.vocab_size),
        special_tokens={i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special},
    )


def _dtype(folder: Path, device: torch.device, config: PreTrainedConfig) -> torch.dtype | str:
    stored = config.dtype
    if stored == torch.float16 and overflows_float16(config.model_type):
        stored = torch.bfloat16
    if device.type == "cuda":
        return stored or "auto"
    small = weight_bytes(folder) <= _SMALL_MODEL_BYTES
    return fastest_dtype(device) if stored == torch.bfloat16 and not small else torch.float32


@torch.no_grad()
def _put_on_kernels(model: PreTrainedModel, *, exact: bool) -> None:
    has_room = _has_room_to_decompress(model)
    for (*_, scheme), names in _siblings(model).items():
        kernels.use_free_cores()
        layers: list[Any] = [model.get_submodule(name) for name in names]
        if product := _product(layers, scheme, exact=exact, has_room=has_room):
            stack = kernels.Stack(product, [layer.out_features for layer in layers])
            for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
                model.set_submodule(name, kernels.StackedLinear(stack, index, layer.bias, model.dtype))
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        # Weights that are not quantized go without it.
        from compressed_tensors.compressors.base import decompress_module  # type: ignore[import-untyped]

        for layer in model.modules():
            if declared := cast(Any, getattr(layer, "quantization_scheme", None)):
                decompress_module(layer, leave_decompressed=declared.input_activations is not None)
        compressor.remove_decompression_hook(model)


def _product(
    layers: list[Any], scheme: Scheme | None, *, exact: bool, has_room: bool
) -> kernels.Product | None:
    if scheme is None:
        weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
        return kernels.float_product(weight)
    packed = torch.cat([layer.weight_packed for layer in layers])
    scales = torch.cat([layer.weight_scale for layer in layers])
    if not exact and (product := kernels.integer_product(packed, scales, scheme)):
        return product
    # Decompressing once is faster than decoding for each product.
    return None if has_room else kernels.decoding_product(packed, scales, scheme)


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
    group_size = weights.group_size if weights.strategy == "group" else None
    return Scheme(weights.num_bits, group_size) if is_ours else None


def _has_room_to_decompress(model: PreTrainedModel) -> bool:
    """The other half of the free memory is left for keys and values, and for other work."""
    packed: list[Any] = [layer for layer in model.modules() if _packed_scheme(layer)]
    needed = sum(layer.in_features * layer.out_features for layer in packed) * model.dtype.itemsize
    is_cuda = model.device.type == "cuda"
    free = torch.cuda.mem_get_info(model.device)[0] if is_cuda else psutil.virtual_memory().available
    return bool(needed < free / 2)
