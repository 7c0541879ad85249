"""Looking for NaN in a shard that is stored as it is. The quantizer looks at those that pass through it."""

from dataclasses import replace
from pathlib import Path

import torch

from greenroom.hub.folder import FolderSource
from greenroom.hub.source import SourceFile
from greenroom.intake.headers import read_header
from greenroom.quantization.checkpoint import Checkpoint, row_runs
from greenroom.quantization.rounding import require_finite

_PIECE_ELEMENTS = 2**22


def require_finite_shard(path: Path) -> None:
    """`path` lies beside its config.json."""
    source = FolderSource(location=str(path.parent), files={path.name: SourceFile(bytes=path.stat().st_size)})
    checkpoint = Checkpoint(path.parent)
    for name, tensor in read_header(source, path.name).items():
        # Old GPT checkpoints store the value that masks attention, which in float16 is infinite.
        if tensor.dtype in ("BF16", "F16", "F32") and tensor.nbytes and not name.endswith(".masked_bias"):
            checkpoint.tensors[name] = replace(tensor, path=path)
            for rows in row_runs(tensor, _PIECE_ELEMENTS):
                require_finite(name, checkpoint.read(name, torch.device("cpu"), rows))
