"""Rounding finite weights to codes, and streaming a shard's tensors through that a few rows at a time.

A weight is (rows, columns), and is approximated by code * scale. Bytes are little-endian.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from greenroom.checkpoints import families
from greenroom.checkpoints.headers import TensorSpec, read_header
from greenroom.checkpoints.tensors import Checkpoint, ShardWriter, row_runs
from greenroom.errors import BadInputError
from greenroom.quantization.plan import Scheme
from greenroom.quantization.workers import across_streams, piece_elements

_FP8_MAX = 448.0
_SAME_WIDTH_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Adding this to a float32 rounds it to an integer, which is then the low bits of the sum.
_ROUNDER = 2.0**23
_CPU = torch.device("cpu")
_ELEMENTS_CHECKED_AT_ONCE = 2**22


def _largest_magnitude(weight: Tensor) -> Tensor:
    """Of each row; not finite if any element is not. Magnitudes compare alike as integers, and faster."""
    bits = weight.view(_SAME_WIDTH_INTEGER[weight.itemsize])
    return (bits & torch.iinfo(bits.dtype).max).amax(dim=-1, keepdim=True).view(weight.dtype)


def storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale close by that is above zero, and that stays exact in `dtype` and when served in bfloat16."""
    smallest = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    return (scale + smallest).bfloat16().to(dtype)


def round_rows(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """8-bit codes as they are stored, and a scale for each row."""
    largest = _largest_magnitude(weight).float()
    values = weight.to(torch.float32, copy=True)
    if scheme.floating:
        scale = storable(largest / _FP8_MAX, weight.dtype)
        return values.div_(scale.float()).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scale
    scale = storable(largest / 127.5, weight.dtype)
    values.mul_(scale.float().reciprocal()).clamp_(-128, 127).add_(_ROUNDER + 128)
    return values.view(torch.int32).to(torch.uint8).view(torch.int32), scale


def pack_nibbles(codes: Tensor) -> Tensor:
    """Codes from -8 to 7, eight to an int32, the first in the lowest bits."""
    nibbles = (codes + 8).to(torch.uint8)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def decode(stored: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """The weight that transformers computes with, in the scale's dtype."""
    if scheme.floating:
        codes = stored.float()
    elif scheme.bits == 8:
        codes = stored.view(torch.uint8).float().sub_(128)
    else:
        pairs = stored.view(torch.uint8)
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1).float().sub_(8)
    groups = codes.view(len(codes), -1, scheme.group_size or codes.shape[1])
    return groups.mul_(scale.float().unsqueeze(-1)).flatten(1).to(scale.dtype)


def round_activations(inputs: Tensor) -> Tensor:
    """What an FP8 kernel sees of its input, which it scales token by token."""
    scale = storable(_largest_magnitude(inputs).float() / _FP8_MAX, torch.float32)
    return (inputs / scale).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).to(inputs.dtype) * scale


def stream_tensors(
    source: Checkpoint, names: Iterable[str], scheme: Scheme, writer: ShardWriter, device: torch.device
) -> None:
    """Round the projections among `names`, and copy the rest."""

    def convert(piece: tuple[TensorSpec, range]) -> None:
        spec, rows = piece
        if families.is_projection(spec.name):
            stored, scale = round_rows(source.read(spec.name, device, rows), scheme)
            write_weight(writer, spec, scheme, stored, scale, rows.start)
            require_finite(spec.name, scale)
        else:
            values = source.read(spec.name, _CPU, rows)
            require_finite(spec.name, values)
            writer.write(spec.name, values, rows.start)

    specs = [source.tensors[name] for name in names]
    pieces = [(spec, rows) for spec in specs for rows in row_runs(spec, piece_elements(device))]
    across_streams(convert, pieces, device)


def write_weight(
    writer: ShardWriter, weight: TensorSpec, scheme: Scheme, stored: Tensor, scale: Tensor, first_row: int = 0
) -> None:
    codes_spec, scale_spec, *shape_spec = scheme.stored_as(weight)
    writer.write(codes_spec.name, stored, first_row)
    writer.write(scale_spec.name, scale, first_row)
    if shape_spec and first_row == 0:
        writer.write(shape_spec[0].name, torch.tensor(weight.shape, device=_CPU))


def require_finite(name: str, values: Tensor) -> None:
    if not values.is_floating_point() or values.itemsize == 1 or not values.numel():
        return
    if not _largest_magnitude(values.flatten()).item() < float("inf"):
        raise BadInputError(
            f"The tensor {name} holds NaN or infinite values, so the training run probably diverged. "
            "Use an earlier checkpoint."
        )


def require_finite_shard(path: Path) -> None:
    """`path` lies beside its config.json."""
    checkpoint = Checkpoint(path.parent)
    for name, tensor in read_header(path).items():
        # Old GPT checkpoints store the value that masks attention, which in float16 is infinite.
        if tensor.dtype in ("BF16", "F16", "F32") and tensor.nbytes and not name.endswith(".masked_bias"):
            checkpoint.tensors[name] = tensor
            for rows in row_runs(tensor, _ELEMENTS_CHECKED_AT_ONCE):
                require_finite(name, checkpoint.read(name, _CPU, rows))
