"""What tensors a source's weight files hold, read without fetching them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from greenroom.errors import BadInputError
from greenroom.hub.source import Source
from greenroom.intake.documents import json_object, refuse_lfs_pointer
from greenroom.intake.files import is_pickle
from greenroom.intake.problems import Problems
from greenroom.quantization.headers import ITEM_BYTES, StoredTensor

MAX_HEADER_BYTES = 25_000_000
MAX_TENSORS = 500_000
_LENGTH_BYTES = 8
_PARALLEL_READS = 8

# Two tensors with the same `path` and `offset` are one tensor under two names.
Header = dict[str, StoredTensor]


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
    size, opening = source.files[shard].bytes, source.read(shard, 0, _LENGTH_BYTES)
    refuse_lfs_pointer(opening, shard)
    if is_pickle(shard):
        from greenroom.intake.pickles import read_pickle_header  # Only pickles wait for torch to load.

        return read_pickle_header(source, shard, opening, MAX_HEADER_BYTES)
    header_bytes = int.from_bytes(opening, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise BadInputError(
            f"{shard} is not a safetensors file, or its header is over the limit of {MAX_HEADER_BYTES:,} bytes."
        )
    if size < (start := _LENGTH_BYTES + header_bytes):
        raise BadInputError(f"{shard} is cut off inside its header. Upload it again.")
    entries = json_object(source.read(shard, _LENGTH_BYTES, header_bytes), f"The header of {shard}")
    entries.pop("__metadata__", None)
    try:
        header, expected = _placed(entries, Path(shard), start)
    except (LookupError, TypeError, ValueError):
        raise BadInputError(
            f"The header of {shard} does not describe tensors. Save the model again."
        ) from None
    if size != expected:
        fault = "is cut off" if size < expected else "is damaged"
        raise BadInputError(
            f"{shard} {fault}: it has {size:,} bytes, and its header says {expected:,}. Upload it again."
        )
    return header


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
