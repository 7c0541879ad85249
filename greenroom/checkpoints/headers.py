"""Which files hold a model's weights, and where each tensor's bytes lie in them. Needs no torch."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.checkpoints.config import json_object
from greenroom.errors import BadInputError

LENGTH_BYTES = 8
ITEM_BYTES = {
    "BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1,
    "I16": 2, "F16": 2, "BF16": 2,
    "I32": 4, "F32": 4,
    "I64": 8, "F64": 8,
}  # fmt: skip
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# One file, or else an index of several, in the order in which transformers looks for them.
FORMATS = ((SINGLE_FILE, INDEX_FILE), ("pytorch_model.bin", "pytorch_model.bin.index.json"))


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


# Two tensors with the same `path` and `offset` are one tensor under two names.
Header = dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size, opening = path.stat().st_size, file.read(LENGTH_BYTES)
            return parse_header(path, size, opening, file.read, _MAX_HEADER_BYTES)
    except OSError as error:
        raise BadInputError(
            f"Cannot read the weights {path} ({error.strerror}). Save or fetch them again."
        ) from error


def parse_header(
    path: Path, size: int, opening: bytes, read_on: Callable[[int], bytes], limit: int
) -> Header:
    """`opening` is the file's first LENGTH_BYTES, and `read_on` gives so many of the bytes that follow."""
    header_bytes = int.from_bytes(opening, "little")
    if header_bytes > limit:
        raise BadInputError(
            f"{path} is not a safetensors file, or its header is over the limit of {limit:,} bytes."
        )
    if size < (start := LENGTH_BYTES + header_bytes):
        raise BadInputError(f"{path} is cut off inside its header. Upload it again.")
    entries = json_object(read_on(header_bytes), f"The header of {path}")
    entries.pop("__metadata__", None)
    try:
        header, expected = _placed(entries, path, start)
    except (LookupError, TypeError, ValueError):
        raise BadInputError(
            f"The header of {path} does not describe tensors. Save the model again."
        ) from None
    if size != expected:
        fault = "is cut off" if size < expected else "is damaged"
        raise BadInputError(
            f"{path} {fault}: it has {size:,} bytes, and its header says {expected:,}. Upload it again."
        )
    return header


def lay_out(path: Path, specs: Iterable[TensorSpec]) -> tuple[bytes, dict[str, StoredTensor]]:
    """The bytes that a file of these tensors starts with, and each tensor's place in it."""
    # Wide types first keep every tensor aligned, as the format allows no padding.
    ordered = sorted(specs, key=lambda spec: -ITEM_BYTES[spec.dtype])
    starts, entries, end = {}, dict[str, object](__metadata__={"format": "pt"}), 0
    for spec in ordered:
        starts[spec.name], end = end, end + spec.nbytes
        offsets = [starts[spec.name], end]
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return header, {
        spec.name: StoredTensor(spec.name, spec.dtype, spec.shape, path, len(header) + starts[spec.name])
        for spec in ordered
    }


def size_of_file(specs: Sequence[TensorSpec]) -> int:
    return len(lay_out(Path(), specs)[0]) + sum(spec.nbytes for spec in specs)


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


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE_FILE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def index_of(files: Mapping[str, Sequence[TensorSpec]]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(spec.nbytes for specs in files.values() for spec in specs)},
        "weight_map": {spec.name: file for file, specs in files.items() for spec in specs},
    }


def _placed(entries: dict[str, dict[str, list[int]]], path: Path, start: int) -> tuple[Header, int]:
    """The tensors, and where the last one ends. The format allows neither a gap nor an overlap."""
    header, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        first, last = entry["data_offsets"]
        tensor = StoredTensor(name, str(entry["dtype"]), tuple(entry["shape"]), path, start + end)
        if len(tensor.shape) > 8 or any(type(n) is not int or n < 0 for n in (*tensor.shape, last)):
            raise ValueError(name)
        # An already quantized model may have dtypes that we only pass on.
        if first != end or (tensor.dtype in ITEM_BYTES and tensor.nbytes != last - first):
            raise ValueError(name)
        header[name], end = tensor, last
    return header, start + end


def _listed_in(index: Path) -> list[Path]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return [index.parent / name for name in sorted(set(weight_map.values()))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadInputError(f"{index} has no weight_map that can be read. Save the model again.") from None
