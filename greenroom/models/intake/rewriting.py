"""Writing a downloaded shard anew, as safetensors and with the adapter merged in, a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from greenroom.checkpoints.tensors import DTYPES, Checkpoint, ShardWriter, row_runs
from greenroom.models.intake.adapter import MergedTensor, Update
from greenroom.models.intake.files import is_pickle
from greenroom.models.intake.pickles import load_pickle

_CPU = torch.device("cpu")
_PIECE_ELEMENTS = 2**22

_Reader = Callable[[str, range | None], torch.Tensor]


def rewrite_shard(shard: Path, out: Path, tensors: Sequence[MergedTensor], adapter: Path | None) -> None:
    """`shard` lies beside its config.json."""
    read_base = _reader(shard)
    read_adapter = _reader(adapter) if adapter else read_base
    with closing(ShardWriter(out, [tensor.spec for tensor in tensors])) as writer, torch.inference_mode():
        for tensor in tensors:
            read = read_adapter if tensor.replacement else read_base
            for rows, values in _pieces(tensor, read, read_adapter):
                writer.write(tensor.spec.name, values.to(DTYPES[tensor.spec.dtype]), rows.start)


def _pieces(
    tensor: MergedTensor, read: _Reader, read_adapter: _Reader
) -> Iterator[tuple[range, torch.Tensor]]:
    runs = row_runs(tensor.spec, _PIECE_ELEMENTS) if tensor.spec.nbytes else []
    update, name = tensor.update, tensor.replacement or tensor.anchor
    if update is None:
        yield from ((rows, read(name, rows)) for rows in runs)
        return
    delta = _delta(update, read_adapter)

    def merged(rows: range) -> torch.Tensor:
        return read(name, rows).float() + delta(slice(rows.start, rows.stop))

    if update.magnitude is None:
        yield from ((rows, merged(rows)) for rows in runs)
        return
    magnitude = read_adapter(update.magnitude, None).float()
    if update.is_transposed:  # An output's weights are a column, so their length takes a pass of its own.
        lengths = torch.stack([merged(rows).square().sum(0) for rows in runs]).sum(0).sqrt()
        yield from ((rows, merged(rows) * (magnitude / lengths)) for rows in runs)
        return
    for rows in runs:
        values = merged(rows)
        yield rows, values * (magnitude[rows.start : rows.stop] / values.norm(dim=1))[:, None]


def _delta(update: Update, read: _Reader) -> Callable[[slice], torch.Tensor]:
    up = read(update.up, None).float() * update.scale
    if update.down is None:
        return lambda rows: up[rows]
    down = read(update.down, None).float()
    left, right = (down.T, up.T) if update.is_transposed else (up, down)
    return lambda rows: left[rows] @ right


def _reader(path: Path) -> _Reader:
    if not is_pickle(path.name):
        checkpoint = Checkpoint(path.parent)
        checkpoint.add(path)
        return lambda name, rows: checkpoint.read(name, _CPU, rows)
    tensors = load_pickle(path)
    return lambda name, rows: torch.atleast_1d(tensors[name])[slice(rows.start, rows.stop) if rows else ...]
