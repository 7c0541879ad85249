"""The safetensors layout: where each tensor's bytes lie. Needs no torch."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from greenroom.errors import BadInputError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

ITEM_BYTES = {
    "BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1,
    "I16": 2, "F16": 2, "BF16": 2,
    "I32": 4, "F32": 4,
    "I64": 8, "F64": 8,
}  # fmt: skip
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class StoredTensor(TensorSpec):
    path: Path
    offset: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            tensors = _parse_header(path, file)
    except OSError as error:
        raise _unreadable(path, error.strerror) from error
    size = path.stat().st_size
    if any(tensor.offset + tensor.nbytes > size for tensor in tensors.values()):
        raise _unreadable(path, "it is cut off")
    return tensors


def _parse_header(path: Path, file: BinaryIO) -> dict[str, StoredTensor]:
    length = int.from_bytes(file.read(8), "little")
    text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                tensor = StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, 8 + length + start)
                if (
                    tensor.dtype not in ITEM_BYTES
                    or tensor.nbytes != end - start
                    or min(start, *tensor.shape, 0)
                ):
                    raise _unreadable(path, f"{name} has an unknown dtype or a wrong size")
                tensors[name] = tensor
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _unreadable(path, "it has no safetensors header") from error
    return tensors


def lay_out(path: Path, specs: Iterable[TensorSpec]) -> tuple[bytes, dict[str, StoredTensor]]:
    """The bytes that a file of these tensors starts with, and each tensor's place in it."""
    # Wide types first keep every tensor aligned, as the format allows no padding.
    ordered = sorted(specs, key=lambda spec: -ITEM_BYTES[spec.dtype])
    starts, entries, end = {}, dict[str, object](__metadata__={"format": "pt"}), 0
    for spec in ordered:
        starts[spec.name], end = end, end + spec.nbytes
        entries[spec.name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [starts[spec.name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {
        spec.name: StoredTensor(spec.name, spec.dtype, spec.shape, path, len(header) + starts[spec.name])
        for spec in ordered
    }


def size_of_file(specs: Sequence[TensorSpec]) -> int:
    return len(lay_out(Path(), specs)[0]) + sum(spec.nbytes for spec in specs)


def shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE_FILE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def index_of(files: Mapping[str, Sequence[TensorSpec]]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(spec.nbytes for specs in files.values() for spec in specs)},
        "weight_map": {spec.name: file for file, specs in files.items() for spec in specs},
    }


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load: it too prefers a single file to an index."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    weight_map: Mapping[str, str] = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"]
    return [folder / name for name in sorted(set(weight_map.values()))]


def _unreadable(path: Path, reason: str | None) -> BadInputError:
    return BadInputError(f"Cannot read the weights {path} ({reason}). Save or fetch them again.")
