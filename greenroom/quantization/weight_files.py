"""Which files of a model's folder hold its weights, and the index that lists them. Needs no torch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from greenroom.errors import BadInputError
from greenroom.quantization.headers import TensorSpec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# One file, or else an index of several, in the order in which transformers looks for them.
FORMATS = ((SINGLE_FILE, INDEX_FILE), ("pytorch_model.bin", "pytorch_model.bin.index.json"))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    for single, index in FORMATS:
        if (folder / single).is_file():
            return [folder / single]
        if (folder / index).is_file():
            return _listed_in(folder / index)
    raise BadInputError(
        f"{folder} has no weights. Give a folder with {SINGLE_FILE}, or with shards and their index."
    )


def shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE_FILE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def index_of(files: Mapping[str, Sequence[TensorSpec]]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(spec.nbytes for specs in files.values() for spec in specs)},
        "weight_map": {spec.name: file for file, specs in files.items() for spec in specs},
    }


def _listed_in(index: Path) -> list[Path]:
    try:
        return [
            index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadInputError(f"{index} has no weight_map that can be read. Save the model again.") from None
