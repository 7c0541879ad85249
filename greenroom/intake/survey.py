"""From an original's config and headers to its weights. Preflight and the job both do this, and agree."""

from collections.abc import Mapping
from typing import Any

from greenroom.errors import BadInputError
from greenroom.hub.source import ADAPTER_CONFIG, CONFIG
from greenroom.intake import tying
from greenroom.intake.adapter import Derivation, plan_merge
from greenroom.intake.files import is_pickle
from greenroom.intake.headers import read_headers
from greenroom.intake.lora_config import LoraConfig
from greenroom.intake.names import embedding_in, head_in
from greenroom.intake.original import Original
from greenroom.intake.problems import Problems, some_of
from greenroom.intake.weights import Weights
from greenroom.jsonfiles import is_plain_utf8, json_object
from greenroom.quantization.headers import ITEM_BYTES, Header, TensorSpec
from greenroom.quantization.weight_files import shard_names


def read_weights(original: Original) -> Weights:
    """Of an original that preflight has passed."""
    problems = Problems()
    weights = survey(original, problems)
    problems.raise_any(original.source.location)
    assert weights
    return weights


def survey(original: Original, problems: Problems) -> Weights | None:
    """None if a fault keeps the weights from being known."""
    whole, before = original.base or original, len(problems)
    lora = problems.attempt(_lora_config, original) if original.files.is_adapter else None
    headers = read_headers(whole.source, whole.files.shards, problems)
    adapter = read_headers(original.source, original.files.shards, problems) if original.base else {}
    data = problems.attempt(whole.source.read_whole, CONFIG) if CONFIG in whole.files.layout else None
    found = None if data is None else problems.attempt(json_object, data, CONFIG)
    if len(problems) > before or not headers or data is None or found is None or bool(lora) != bool(adapter):
        return None
    if (stored := problems.attempt(_tensors_of, original, headers)) is None:
        return None
    config = _settle_tying(original, found, stored, problems)
    derivations: dict[str, Derivation] | None = {}
    if lora:
        own = adapter[original.files.shards[0]]
        derivations = problems.attempt(_merge, original, lora, own, stored, config)
    if derivations is None:
        return None
    config = _after_merge(config, stored, derivations)
    left_out = set(original.left_out)
    files: dict[str, list[TensorSpec]] = {shard: [] for shard in headers}
    for name in (name for name in stored | derivations if name not in left_out):
        derived = derivations.get(name)
        files[stored[derived.anchor if derived else name].path.name].append(
            derived.spec if derived else stored[name]
        )
    named = dict(zip(_plain_names(list(files)), files.values(), strict=True))
    return Weights(original, config, config != found or not is_plain_utf8(data), named, derivations)


def _lora_config(original: Original) -> LoraConfig:
    return LoraConfig.of(json_object(original.source.read_whole(ADAPTER_CONFIG), ADAPTER_CONFIG))


def _tensors_of(original: Original, headers: Mapping[str, Header]) -> Header | None:
    """None if shards are missing, which choosing the files has told."""
    tensors: Header = {}
    for shard, header in headers.items():
        if twice := sorted(header.keys() & tensors.keys()):
            raise BadInputError(
                f"{some_of(twice)} is in both {tensors[twice[0]].path} and {shard}, so the shards may be of two "
                "saves. Save the model again, into an empty folder."
            )
        tensors |= header
    whole = original.base or original
    for index in set(whole.files.layout) - {CONFIG}:
        weight_map = json_object(whole.source.read_whole(index), index)["weight_map"]
        if any(str(shard) not in headers for shard in weight_map.values()):
            return None
        if lost := sorted(name for name in weight_map if name not in tensors and not head_in([name])):
            raise BadInputError(
                f"{index} lists {some_of(lost)}, which no shard holds. Upload the index and shards of one save."
            )
    return tensors


def _settle_tying(
    original: Original, config: dict[str, Any], stored: Header, problems: Problems
) -> dict[str, Any]:
    """The config to serve. A head that is only another name for the embedding is taken out of `stored`."""
    embedding, head = embedding_in(stored), head_in(stored)
    if not (embedding and head and tying.says_tied(config)):
        return config
    if tying.is_alias(stored[embedding], stored[head]):
        del stored[head]
        return config
    if tying.look_alike((original.base or original).source, stored[embedding], stored[head]):
        return config
    problems.warnings.append(
        f"config.json ties the head to the embedding, but the weights have their own {head}. "
        "As in transformers it is used, so the artifact has tie_word_embeddings false."
    )
    return tying.untied(config)


def _merge(
    original: Original, lora: LoraConfig, adapter: Header, stored: Header, config: dict[str, Any]
) -> dict[str, Derivation]:
    assert original.base
    if config.get("quantization_config") or any(t.dtype not in ITEM_BYTES for t in stored.values()):
        raise BadInputError(
            f"The base model {original.base.source.location} is quantized, so nothing can be merged into it. "
            f"Set base_model_name_or_path in {ADAPTER_CONFIG} to the model that it was made from."
        )
    return plan_merge(lora, adapter, stored, str(config.get("model_type")))


def _after_merge(
    config: dict[str, Any], stored: Header, derivations: Mapping[str, Derivation]
) -> dict[str, Any]:
    embedding, head = embedding_in(derivations), head_in(derivations)
    if embedding and (rows := derivations[embedding].spec.rows) != stored[embedding].rows:
        config = tying.with_text_setting(config, "vocab_size", rows)
    if head or (embedding and head_in(stored)):
        config = tying.untied(config)
    return config


def _plain_names(shards: list[str]) -> list[str]:
    return shard_names(len(shards)) if is_pickle(shards[0]) else shards
