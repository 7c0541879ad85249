"""Quantizing and measuring a model whose shards come and go, in a way that can be taken up again."""

from pathlib import Path

import safetensors.torch
import torch

from greenroom.quantization.chats import damage_tokens
from greenroom.quantization.checkpoint import Checkpoint
from greenroom.quantization.damage import DamageMeter
from greenroom.quantization.layout import Layout
from greenroom.quantization.profiles import Damage
from greenroom.quantization.quantize import Quantizer
from greenroom.quantization.workers import explaining_gpu_memory


class ShardStream:
    """For each shard in turn: `quantize` unless it is there, then `measure`. Its file may then go."""

    def __init__(self, source: Path, out: Path, layout: Layout, device: torch.device) -> None:
        """`source` has the config and tokenizer, and `out` has the layout's files."""
        self._source, self._out = Checkpoint(source), Checkpoint(out)
        self._shards, self._device = {shard.name: shard for shard in layout.shards}, device
        with explaining_gpu_memory(device):
            self._quantizer = Quantizer(self._source, layout, device)
            self._meter = DamageMeter(self._source, self._out, damage_tokens(source), device)
        calibrator = self._quantizer.calibrator
        self._passes = self._meter.models + ([calibrator.model] if calibrator else [])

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
        """All that later shards need from the earlier ones: each forward pass's hidden states."""
        states = {f"{p}.{s}": h for p, model in enumerate(self._passes) for s, h in enumerate(model.hidden)}
        return safetensors.torch.save({name: hidden.to("cpu", copy=True) for name, hidden in states.items()})

    def restore(self, state: bytes) -> None:
        states = safetensors.torch.load(state)
        for p, model in enumerate(self._passes):
            count = sum(name.startswith(f"{p}.") for name in states)
            model.hidden = [states[f"{p}.{s}"].to(self._device, model.dtype, copy=True) for s in range(count)]

    def _add_sources(self, name: str) -> None:
        for source in self._shards[name].sources:
            self._source.add(self._source.folder / source)
