"""A config that ties the head to the embedding, beside weights that store both."""

from typing import Any

from greenroom.hub.source import Source
from greenroom.intake.files import is_pickle
from greenroom.quantization.headers import ITEM_BYTES, StoredTensor

_KEY = "tie_word_embeddings"
_SAMPLE_BYTES = 512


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
