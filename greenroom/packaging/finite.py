"""Looking for NaN in a shard that is stored as it is. The quantizer looks at those that pass through it."""

from pathlib import Path

import torch

from greenroom.quantization.checkpoint import Checkpoint, row_runs
from greenroom.quantization.headers import read_header
from greenroom.quantization.rounding import require_finite

_PIECE_ELEMENTS = 2**22


def require_finite_shard(path: Path) -> None:
    """`path` lies beside its config.json."""
    checkpoint = Checkpoint(path.parent)
    for name, tensor in read_header(path).items():
        # Old GPT checkpoints store the value that masks attention, which in float16 is infinite.
        if tensor.dtype in ("BF16", "F16", "F32") and tensor.nbytes and not name.endswith(".masked_bias"):
            checkpoint.tensors[name] = tensor
            for rows in row_runs(tensor, _PIECE_ELEMENTS):
                require_finite(name, checkpoint.read(name, torch.device("cpu"), rows))
