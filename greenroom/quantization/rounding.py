"""Streaming tensors to a shard, a few rows at a time: rounded to 8 bits, or as they are."""

from collections.abc import Iterable

import torch

from greenroom.errors import BadInputError
from greenroom.quantization import codes, families
from greenroom.quantization.checkpoint import Checkpoint, ShardWriter, row_runs
from greenroom.quantization.headers import TensorSpec
from greenroom.quantization.schemes import Scheme
from greenroom.quantization.workers import across_streams, piece_elements

_CPU = torch.device("cpu")


def stream_tensors(
    source: Checkpoint, names: Iterable[str], scheme: Scheme, writer: ShardWriter, device: torch.device
) -> None:
    """Round the projections among `names`, and copy the rest."""

    def convert(piece: tuple[TensorSpec, range]) -> None:
        spec, rows = piece
        if families.is_projection(spec.name):
            stored, scale = codes.round_rows(source.read(spec.name, device, rows), scheme)
            write_weight(writer, spec, scheme, stored, scale, rows.start)
            require_finite(spec.name, scale)
        else:
            values = source.read(spec.name, _CPU, rows)
            require_finite(spec.name, values)
            writer.write(spec.name, values, rows.start)

    specs = [source.tensors[name] for name in names]
    across_streams(
        convert, [(s, rows) for s in specs for rows in row_runs(s, piece_elements(device))], device
    )


def write_weight(
    writer: ShardWriter,
    weight: TensorSpec,
    scheme: Scheme,
    stored: torch.Tensor,
    scale: torch.Tensor,
    first_row: int = 0,
) -> None:
    codes_spec, scale_spec, *shape_spec = scheme.stored_as(weight)
    writer.write(codes_spec.name, stored, first_row)
    writer.write(scale_spec.name, scale, first_row)
    if shape_spec and first_row == 0:
        writer.write(shape_spec[0].name, torch.tensor(weight.shape, device=_CPU))


def require_finite(name: str, values: torch.Tensor) -> None:
    if not values.is_floating_point() or values.itemsize == 1 or not values.numel():
        return
    if not codes.largest_magnitude(values.flatten()).item() < float("inf"):
        raise BadInputError(
            f"The tensor {name} holds NaN or infinite values, so the training run probably diverged. "
            "Use an earlier checkpoint."
        )
