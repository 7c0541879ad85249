"""The shapes of a shard's tensors, read from its safetensors header."""

from greenroom.errors import BadInputError
from greenroom.hub.source import Source
from greenroom.preflight.files import json_object

MAX_HEADER_BYTES = 25_000_000
_LENGTH_BYTES = 8

Shapes = dict[str, tuple[int, ...]]


def read_shapes(source: Source, shard: str) -> Shapes:
    what, size = f"{shard} of {source.location}", source.files[shard].bytes
    opening = source.read(shard, 0, _LENGTH_BYTES)
    if opening == b"version ":
        raise BadInputError(
            f"{what} is a Git LFS pointer, not weights. Run `git lfs pull`, or upload the real file."
        )
    header_bytes = int.from_bytes(opening, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise BadInputError(
            f"{what} is not a safetensors file, or its header is over the limit of {MAX_HEADER_BYTES:,} bytes."
        )
    if size < _LENGTH_BYTES + header_bytes:
        raise BadInputError(f"{what} is cut off inside its header. Upload it again.")
    header = json_object(source.read(shard, _LENGTH_BYTES, header_bytes), f"The header of {what}")
    header.pop("__metadata__", None)
    try:
        shapes = {name: tuple(int(length) for length in tensor["shape"]) for name, tensor in header.items()}
        data_bytes = max((int(tensor["data_offsets"][1]) for tensor in header.values()), default=0)
    except (LookupError, TypeError, ValueError, OverflowError):
        raise BadInputError(
            f"The header of {what} does not describe tensors. Save the model again."
        ) from None
    if size != (expected := _LENGTH_BYTES + header_bytes + data_bytes):
        fault = "is cut off" if size < expected else "is damaged"
        raise BadInputError(
            f"{what} {fault}: it has {size:,} bytes, and its header says {expected:,}. Upload it again."
        )
    return shapes
