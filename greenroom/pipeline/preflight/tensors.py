"""Whether the stored tensors are the ones that the config describes."""

import math
import re
from collections import Counter

import transformers

from greenroom.checkpoints import families
from greenroom.checkpoints.families import canonical_name, embedding_in, head_in
from greenroom.formats.schema import Problems, some_of
from greenroom.quantization.plan import Shapes

# Older versions of transformers stored these buffers. Every loader passes over them.
_OLD_BUFFER = re.compile(r".*\.(?:inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)")
# Stored one by one, and stacked in memory.
_EXPERT = ".experts."
_WRAPPERS = {
    "_orig_mod.": "torch.compile. Save model._orig_mod",
    "module.": "DistributedDataParallel or DeepSpeed. Save model.module",
    "_checkpoint_wrapped_module.": "FSDP's activation checkpointing. Save the unwrapped model",
    "_fsdp_wrapped_module.": "FSDP. Save the unwrapped model",
    "base_layer.": "peft, with the adapter not merged. Save the result of merge_and_unload()",
    "base_model.": "peft. Save the result of merge_and_unload()",
}


def check_tensors(
    skeleton: transformers.PreTrainedModel, shapes: Shapes, is_quantized: bool, problems: Problems
) -> list[str]:
    """Returns those that the model has no place for, where that is sure."""
    if fault := _wrapped(shapes) or _not_gathered(shapes):
        problems.add(fault)
        return []
    plain = [name for name in shapes if _EXPERT not in name and not _OLD_BUFFER.fullmatch(name)]
    stored = {canonical_name(name): name for name in plain}
    expected = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    described = {canonical_name(name): shape for name, shape in expected.items() if _EXPERT not in name}
    embedding, head = embedding_in(described), head_in(described)
    misfits = [key for key in described if key in stored and shapes[stored[key]] != described[key]]
    if embedding in misfits and shapes[stored[embedding]][1:] == described[embedding][1:]:
        problems.add(
            f"config.json has a vocab_size of {described[embedding][0]:,}, but {stored[embedding]} has "
            f"{shapes[stored[embedding]][0]:,} rows. If tokens were added in training, correct vocab_size."
        )
        misfits = [key for key in misfits if key not in (embedding, head)]
    if is_quantized:  # Its tensors have names and shapes of the quantizer's own.
        return []
    if misfits:
        name = stored[misfits[0]]
        problems.add(
            f"{name} has the shape {list(shapes[name])}, but config.json describes {list(described[misfits[0]])}. "
            "Upload the config that was saved with these weights."
        )
    unexpected = sorted(name for key, name in stored.items() if key not in described)
    is_known = skeleton.config.model_type in families.FAMILIES
    # In another family, a name that we cannot place may be one that transformers translates.
    if (missing := _missing(skeleton, stored)) and (is_known or not unexpected):
        problems.add(_told_missing(missing, shapes))
    elif is_known and unexpected:
        _tell_unexpected(unexpected, described, problems)
    if is_known:
        _check_experts(expected, shapes, problems)
    return unexpected if is_known else []


def _check_experts(expected: Shapes, shapes: Shapes, problems: Problems) -> None:
    """By their number of weights, which is the same whether they are stacked or not."""
    stored, described = _expert_weights(shapes), _expert_weights(expected)
    blocks = set(map(families.block_of, shapes))
    for block, count in described.items():
        if block in blocks and stored[block] != count:
            problems.add(
                f"The experts of block {block} have {stored[block]:,} weights, but config.json describes {count:,}. "
                "Save the whole model again, with its config."
            )
            return


def _expert_weights(shapes: Shapes) -> Counter[int | None]:
    counts: Counter[int | None] = Counter()
    for name, shape in shapes.items():
        if _EXPERT in name:
            counts[families.block_of(name)] += math.prod(shape)
    return counts


def _wrapped(shapes: Shapes) -> str | None:
    for part, advice in _WRAPPERS.items():
        if name := next((name for name in shapes if f".{part}" in f".{name}"), None):
            return f"Tensors are named like {name:.200}, so the model was saved while wrapped by {advice}."
    return None


def _not_gathered(shapes: Shapes) -> str | None:
    if empty := sorted(name for name, shape in shapes.items() if shape == (0,) and name.endswith(".weight")):
        return (
            f"Tensors are empty ({some_of(empty)}), as when DeepSpeed ZeRO-3 or FSDP saves without gathering them. "
            "Gather the weights, and save the model again."
        )
    return None


def _missing(skeleton: transformers.PreTrainedModel, stored: dict[str, str]) -> list[str]:
    """Of tied parameters, any one will do."""
    names: dict[int, list[str]] = {}
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        if _EXPERT not in name:
            names.setdefault(id(parameter), []).append(name)
    return [tied[0] for tied in names.values() if not any(canonical_name(name) in stored for name in tied)]


def _told_missing(missing: list[str], shapes: Shapes) -> str:
    if len(missing) == 1 and head_in(missing):
        return (
            f"The weights have no {missing[0]}. If the head is the embedding, set tie_word_embeddings to true "
            "in config.json. If not, save the model with its head."
        )
    block = families.block_of(missing[0])
    if block is not None and block not in set(map(families.block_of, shapes)):
        return (
            f"config.json describes a block {block}, but the weights have none. Save the whole model again."
        )
    return f"The weights lack {some_of(missing)}, which would be served as noise. Save the whole model again."


def _tell_unexpected(unexpected: list[str], described: Shapes, problems: Problems) -> None:
    blocks = {None, *map(families.block_of, described)}
    if beyond := [name for name in unexpected if families.block_of(name) not in blocks]:
        problems.add(
            f"The weights have more blocks than config.json describes ({some_of(beyond)}). Correct num_hidden_layers."
        )
    else:
        problems.warnings.append(
            f"The model has no place for {some_of(unexpected)}, so the artifact goes without."
        )
