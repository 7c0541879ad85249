"""Quantizing a model, one output shard at a time."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from greenroom.progress import report
from greenroom.quantization import families
from greenroom.quantization.chats import Chat, calibration_tokens
from greenroom.quantization.checkpoint import Checkpoint, ShardWriter
from greenroom.quantization.headers import read_header
from greenroom.quantization.layout import Layout
from greenroom.quantization.profiles import Profile
from greenroom.quantization.rounding import stream_tensors
from greenroom.quantization.shards import Shard
from greenroom.quantization.weight_files import weight_files
from greenroom.quantization.workers import explaining_gpu_memory

if TYPE_CHECKING:
    from greenroom.quantization.calibration import Calibrator


class Quantizer:
    """Writes the layout's shards, in order. A source file has to be there only while a shard needs it."""

    def __init__(
        self, source: Checkpoint, layout: Layout, device: torch.device, chats: Sequence[Chat] | None = None
    ) -> None:
        self._source, self._layout, self._device = source, layout, device
        self.calibrator: Calibrator | None = None
        if layout.scheme.group_size:
            from greenroom.quantization import calibration  # Only q4 waits for transformers to load.

            sequences = calibration_tokens(source.folder, chats)
            self.calibrator = calibration.Calibrator(source, sequences, layout.scheme, device)

    def write_shard(self, shard: Shard, out: Path) -> None:
        layout = self._layout
        earlier = layout.shards[: layout.shards.index(shard)]
        done = sum(layout.inputs[name].nbytes for other in earlier for name in other.writes)
        total = sum(spec.nbytes for spec in layout.inputs.values())
        with closing(ShardWriter(out / shard.name, layout.outputs(shard))) as writer, torch.inference_mode():
            for segment in shard.segments:
                streamed = [
                    name for name in segment.writes if not (self.calibrator and families.is_projection(name))
                ]
                stream_tensors(self._source, streamed, layout.scheme, writer, self._device)
                if self.calibrator:
                    self.calibrator.take(segment, writer)
                done += sum(layout.inputs[name].nbytes for name in segment.writes)
                report("quantize", done, total, "bytes")


def quantize_folder(
    source: Path, out: Path, profile: Profile, device: torch.device, chats: Sequence[Chat] | None = None
) -> None:
    """Write the quantized weights, their index if they are sharded, and config.json. Nothing else."""
    checkpoint = Checkpoint.whole(source)
    headers = {path.name: list(read_header(path).values()) for path in weight_files(source)}
    layout = Layout(checkpoint.config, headers, profile)
    out.mkdir(parents=True, exist_ok=True)
    with explaining_gpu_memory(device):
        quantizer = Quantizer(checkpoint, layout, device, chats)
        for shard in layout.shards:
            quantizer.write_shard(shard, out)
    layout.write(out)
