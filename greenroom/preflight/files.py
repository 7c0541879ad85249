"""Which of a source's files make the model. Nothing else is ever fetched."""

import json
import re
from typing import Any

from greenroom.errors import BadInputError, IncompleteRepoError
from greenroom.hub.source import Source
from greenroom.schema import Value

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
MAX_SMALL_FILE_BYTES = 100_000_000

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tekken.json",
)
_COMPANIONS = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_SHARD_NAME = re.compile(r"\w[\w.+-]{0,200}\.safetensors", re.ASCII)


class ModelFiles(Value):
    shards: tuple[str, ...]
    # config.json, and the index if there is one: with the shards, these decide the quantized weights.
    layout: tuple[str, ...]
    # Tokenizer, chat template and generation config, which an artifact holds byte for byte.
    companions: tuple[str, ...]

    @property
    def small(self) -> tuple[str, ...]:
        return self.layout + self.companions

    @property
    def all(self) -> tuple[str, ...]:
        return self.small + self.shards


def select_files(source: Source) -> ModelFiles:
    _refuse_oversized(source)
    if CONFIG not in source.files:
        raise _no_config(source)
    if SINGLE_SHARD in source.files:
        shards, layout = [SINGLE_SHARD], [CONFIG]
    elif INDEX in source.files:
        shards, layout = _indexed_shards(source), [CONFIG, INDEX]
    else:
        raise _no_weights(source)
    if not any(name in source.files for name in _VOCABULARIES):
        raise IncompleteRepoError(
            f"{source.location} has no tokenizer. Add its files, as tokenizer.save_pretrained() writes them."
        )
    companions = tuple(name for name in _COMPANIONS if name in source.files)
    return ModelFiles(shards=tuple(shards), layout=tuple(layout), companions=companions)


def json_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        document = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{what} is not valid JSON ({error}). Save it again.") from None
    if not isinstance(document, dict):
        raise BadInputError(f"{what} should hold a JSON object. Save it again.")
    return document


def _refuse_oversized(source: Source) -> None:
    for name in (CONFIG, INDEX, *_COMPANIONS):
        if name in source.files and source.files[name].bytes > MAX_SMALL_FILE_BYTES:
            raise BadInputError(
                f"{name} of {source.location} is larger than the limit of {MAX_SMALL_FILE_BYTES:,} bytes."
            )


def _indexed_shards(source: Source) -> list[str]:
    what = f"{INDEX} of {source.location}"
    weight_map = json_object(source.read_whole(INDEX), what).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BadInputError(f"{what} has no weight_map. Save the model again.")
    shards = sorted({str(shard) for shard in weight_map.values()})
    if odd := [shard for shard in shards if not _SHARD_NAME.fullmatch(shard)]:
        raise BadInputError(f"{what} names {odd[0]!r:.200}, which is not a safetensors file beside it.")
    if absent := [shard for shard in shards if shard not in source.files]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise IncompleteRepoError(f"{what} names shards that are not there: {absent[0]}{more}. Upload them.")
    return shards


def _no_config(source: Source) -> BadInputError:
    if "adapter_config.json" in source.files:
        return BadInputError(
            f"{source.location} holds only an adapter. Merge it into its base model "
            "(peft's merge_and_unload), and submit that."
        )
    candidates = sorted(
        source.path_of(name).removesuffix(f"/{CONFIG}")
        for name in source.files
        if name.endswith(f"/{CONFIG}")
    )
    where = f"{source.location}/{source.subfolder}" if source.subfolder else source.location
    if candidates:
        return IncompleteRepoError(
            f"{where} has no {CONFIG}. Set subfolder to one of: {', '.join(candidates[:20])}."
        )
    return IncompleteRepoError(f"{where} has no {CONFIG}. Give a model as save_pretrained() writes it.")


def _no_weights(source: Source) -> BadInputError:
    if any(re.fullmatch(r"pytorch_model.*\.bin", name) for name in source.files):
        return BadInputError(
            f"{source.location} has its weights only as pytorch_model*.bin. "
            "Save them as safetensors, which save_pretrained() does by default."
        )
    return IncompleteRepoError(
        f"{source.location} has no weights: neither {SINGLE_SHARD} nor {INDEX}. Upload them."
    )
