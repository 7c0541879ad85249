"""Quantizing a model one output shard at a time: a whole folder, or the package job's stream of shards."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch

from greenroom.checkpoints import families
from greenroom.checkpoints.headers import read_header, weight_files
from greenroom.checkpoints.tensors import Checkpoint, ShardWriter
from greenroom.formats.profiles import Damage, Profile
from greenroom.quantization.chats import Chat, DamageText, calibration_tokens
from greenroom.quantization.layout import Layout, Shard
from greenroom.quantization.rounding import stream_tensors
from greenroom.quantization.workers import explaining_gpu_memory
from greenroom.system.progress import report

if TYPE_CHECKING:
    from greenroom.quantization.calibration import Calibrator


class _Quantizer:
    """Writes the layout's shards, in order. A source file has to be there only while a shard needs it."""

    def __init__(
        self, source: Checkpoint, layout: Layout, device: torch.device, chats: Sequence[Chat] | None = None
    ) -> None:
        self._source, self._layout, self._device = source, layout, device
        self.calibrator: Calibrator | None = None
        if layout.is_calibrated:
            from greenroom.quantization import calibration  # Plain rounding goes without transformers.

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
        quantizer = _Quantizer(checkpoint, layout, device, chats)
        for shard in layout.shards:
            quantizer.write_shard(shard, out)
    layout.write(out)


class ShardStream:
    """For each shard in turn: `quantize` unless it is there, then `measure`. Its file may then go."""

    def __init__(
        self, source: Path, out: Path, layout: Layout, device: torch.device, text: DamageText, *, whole: bool
    ) -> None:
        """`source` has the config and tokenizer, and `out` has the layout's files."""
        from greenroom.quantization.damage import DamageMeter  # Plain rounding goes without transformers.

        self._source, self._out = Checkpoint(source), Checkpoint(out)
        self._shards, self._device = {shard.name: shard for shard in layout.shards}, device
        with explaining_gpu_memory(device):
            self._quantizer = _Quantizer(self._source, layout, device)
            self._meter = DamageMeter(self._source, self._out, text, device, whole=whole)
        calibrator = self._quantizer.calibrator
        self._passes = self._meter.models + (calibrator.models if calibrator else [])

    def quantize(self, name: str) -> None:
        self._add_sources(name)
        with explaining_gpu_memory(self._device):
            self._quantizer.write_shard(self._shards[name], self._out.folder)

    def measure(self, name: str) -> Damage | None:
        """The damage, once the last shard is through."""
        self._add_sources(name)
        self._out.add(self._out.folder / name)
        with explaining_gpu_memory(self._device):
            for segment in self._shards[name].segments:
                self._meter.take(segment)
            return self._meter.result() if name == list(self._shards)[-1] else None

    def state(self) -> bytes:
        """What later shards need from the earlier ones: hidden states. Those of a private text would reveal it."""
        private = self._meter.models if self._meter.text.is_private else []
        passes = [(p, model) for p, model in enumerate(self._passes) if model not in private]
        states = {f"{p}.{s}": h for p, model in passes for s, h in enumerate(model.hidden)}
        return safetensors.torch.save({name: hidden.to("cpu", copy=True) for name, hidden in states.items()})

    def restore(self, state: bytes) -> None:
        states = safetensors.torch.load(state)
        for p, model in enumerate(self._passes):
            count = sum(name.startswith(f"{p}.") for name in states)
            model.hidden = [states[f"{p}.{s}"].to(self._device, model.dtype, copy=True) for s in range(count)]

    def _add_sources(self, name: str) -> None:
        for source in self._shards[name].sources:
            self._source.add(self._source.folder / source)
