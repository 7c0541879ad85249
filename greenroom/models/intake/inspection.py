"""From a model's config and headers to its weights. Preflight and the job both use this, so they agree."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.checkpoints.config import is_plain_utf8, json_object, refuse_lfs_pointer
from greenroom.checkpoints.headers import (
    ITEM_BYTES,
    LENGTH_BYTES,
    Header,
    StoredTensor,
    TensorSpec,
    parse_header,
    shard_names,
)
from greenroom.errors import BadInputError
from greenroom.models.hub.source import ADAPTER_CONFIG, CONFIG, Source
from greenroom.models.intake.adapter import LoraConfig, MergedTensor, embedding_in, head_in, plan_merge
from greenroom.models.intake.files import Problems, is_pickle, some_of
from greenroom.models.intake.source_model import SourceModel
from greenroom.models.intake.weights import Weights

MAX_HEADER_BYTES = 25_000_000
MAX_TENSORS = 500_000
_PARALLEL_READS = 8


_KEY = "tie_word_embeddings"
_SAMPLE_BYTES = 512


def read_weights(original: SourceModel) -> Weights:
    """Of an original that preflight has passed."""
    problems = Problems()
    weights = inspect_weights(original, problems)
    problems.raise_any(original.source.location)
    assert weights
    return weights


def inspect_weights(original: SourceModel, problems: Problems) -> Weights | None:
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
    merged_tensors: dict[str, MergedTensor] | None = {}
    if lora:
        own = adapter[original.files.shards[0]]
        merged_tensors = problems.attempt(_merge, original, lora, own, stored, config)
    if merged_tensors is None:
        return None
    config = _after_merge(config, stored, merged_tensors)
    left_out = set(original.left_out)
    files: dict[str, list[TensorSpec]] = {shard: [] for shard in headers}
    for name in (name for name in stored | merged_tensors if name not in left_out):
        derived = merged_tensors.get(name)
        files[stored[derived.anchor if derived else name].path.name].append(
            derived.spec if derived else stored[name]
        )
    named = dict(zip(_plain_names(list(files)), files.values(), strict=True))
    return Weights(original, config, config != found or not is_plain_utf8(data), named, merged_tensors)


def _lora_config(original: SourceModel) -> LoraConfig:
    return LoraConfig.of(json_object(original.source.read_whole(ADAPTER_CONFIG), ADAPTER_CONFIG))


def _tensors_of(original: SourceModel, headers: Mapping[str, Header]) -> Header | None:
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
    original: SourceModel, config: dict[str, Any], stored: Header, problems: Problems
) -> dict[str, Any]:
    """The config to serve. A head that is only another name for the embedding is taken out of `stored`."""
    embedding, head = embedding_in(stored), head_in(stored)
    if not (embedding and head and says_tied(config)):
        return config
    if is_alias(stored[embedding], stored[head]):
        del stored[head]
        return config
    if look_alike((original.base or original).source, stored[embedding], stored[head]):
        return config
    problems.warnings.append(
        f"config.json ties the head to the embedding, but the weights have their own {head}. "
        "As in transformers it is used, so the artifact has tie_word_embeddings false."
    )
    return untied(config)


def _merge(
    original: SourceModel, lora: LoraConfig, adapter: Header, stored: Header, config: dict[str, Any]
) -> dict[str, MergedTensor]:
    assert original.base
    if config.get("quantization_config") or any(t.dtype not in ITEM_BYTES for t in stored.values()):
        raise BadInputError(
            f"The base model {original.base.source.location} is quantized, so nothing can be merged into it. "
            f"Set base_model_name_or_path in {ADAPTER_CONFIG} to the model that it was made from."
        )
    return plan_merge(lora, adapter, stored, str(config.get("model_type")))


def _after_merge(
    config: dict[str, Any], stored: Header, merged_tensors: Mapping[str, MergedTensor]
) -> dict[str, Any]:
    embedding, head = embedding_in(merged_tensors), head_in(merged_tensors)
    if embedding and (rows := merged_tensors[embedding].spec.rows) != stored[embedding].rows:
        config = with_text_setting(config, "vocab_size", rows)
    if head or (embedding and head_in(stored)):
        config = untied(config)
    return config


def _plain_names(shards: list[str]) -> list[str]:
    return shard_names(len(shards)) if is_pickle(shards[0]) else shards


def read_headers(source: Source, shards: Sequence[str], problems: Problems) -> dict[str, Header]:
    """Those of the shards that are sound."""
    headers: dict[str, Header] = {}

    def read(shard: str) -> Header | BadInputError:
        try:
            return read_header(source, shard)
        except BadInputError as error:
            return BadInputError(str(error))  # Without its traceback, which holds the header.

    pool, count = ThreadPoolExecutor(_PARALLEL_READS), 0
    try:
        for shard, found in zip(shards, pool.map(read, shards), strict=True):
            if isinstance(found, BadInputError):
                problems.errors.append(found)
            elif (count := count + len(found)) > MAX_TENSORS:
                problems.add(f"It has more than the limit of {MAX_TENSORS:,} tensors. Is it one model?")
                break
            else:
                headers[shard] = found
    finally:
        pool.shutdown(cancel_futures=True)
    return headers


def read_header(source: Source, shard: str) -> Header:
    size, opening = source.files[shard].bytes, source.read(shard, 0, LENGTH_BYTES)
    refuse_lfs_pointer(opening, shard)
    if is_pickle(shard):
        from greenroom.models.intake.pickles import read_pickle_header  # Only pickles wait for torch to load.

        return read_pickle_header(source, shard, opening, MAX_HEADER_BYTES)
    read_on = partial(source.read, shard, LENGTH_BYTES)
    return parse_header(Path(shard), size, opening, read_on, MAX_HEADER_BYTES)


def says_tied(config: dict[str, Any]) -> bool:
    if _KEY in config:
        return bool(config[_KEY])
    import transformers  # Only it knows each family's default, and few configs leave the key out.

    kind = str(config.get("model_type"))
    return kind in transformers.CONFIG_MAPPING and bool(
        getattr(transformers.CONFIG_MAPPING[kind], _KEY, False)
    )


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """transformers uses a head that differs whatever the config says, but vLLM goes by the config."""
    return with_text_setting(config, _KEY, False) | {_KEY: False}


def with_text_setting(config: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": text | {key: value}}
    return config | {key: value}


def is_alias(one: StoredTensor, other: StoredTensor) -> bool:
    """torch.save stores tied tensors once, under both names."""
    return (one.path, one.offset, one.shape) == (other.path, other.offset, other.shape)


def look_alike(source: Source, one: StoredTensor, other: StoredTensor) -> bool:
    """By their start, middle and end: training a head changes every row, and added tokens come last."""
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in ITEM_BYTES:
        return False
    if is_pickle(one.path.name):
        return False
    length = min(_SAMPLE_BYTES, one.nbytes)
    return all(
        source.read(one.path.name, one.offset + start, length)
        == source.read(other.path.name, other.offset + start, length)
        for start in (0, (one.nbytes - length) // 2, one.nbytes - length)
    )
