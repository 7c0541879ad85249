"""Quantizing a model, one output shard at a time."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from greenroom.errors import BadInputError
from greenroom.progress import report
from greenroom.quantization import families
from greenroom.quantization.chats import Chat, calibration_tokens
from greenroom.quantization.checkpoint import Checkpoint, ShardWriter
from greenroom.quantization.headers import INDEX_FILE, TensorSpec
from greenroom.quantization.plan import choose_scheme, outputs_of, refusals
from greenroom.quantization.profiles import Profile
from greenroom.quantization.rounding import stream_tensors
from greenroom.quantization.shards import Shard, plan_shards
from greenroom.quantization.workers import explaining_gpu_memory

if TYPE_CHECKING:
    from greenroom.quantization.calibration import Calibrator


class Quantizer:
    """Writes `shards`, in order. A source file has to be in `source` only while a shard needs it."""

    def __init__(
        self,
        source: Checkpoint,
        headers: Mapping[str, Sequence[TensorSpec]],
        profile: Profile,
        device: torch.device,
        chats: Sequence[Chat] | None = None,
    ) -> None:
        self._specs = {spec.name: spec for specs in headers.values() for spec in specs}
        shapes = {name: spec.shape for name, spec in self._specs.items()}
        if reasons := refusals(source.config, shapes, profile):
            raise BadInputError(" ".join(reasons))
        for spec in self._specs.values():
            if families.is_projection(spec.name) and spec.dtype not in ("BF16", "F16", "F32"):
                raise BadInputError(
                    f"{spec.name} is {spec.dtype}. Save the model in bfloat16, float16 or float32."
                )
        self._source, self._device = source, device
        self._scheme = choose_scheme(shapes, profile)
        self.shards = plan_shards({spec.name: file for file, specs in headers.items() for spec in specs})
        self.calibrator: Calibrator | None = None
        if self._scheme.group_size:
            from greenroom.quantization import calibration  # Only q4 waits for transformers to load.

            sequences = calibration_tokens(source.folder, chats)
            self.calibrator = calibration.Calibrator(source, sequences, self._scheme, device)

    def outputs(self, shard: Shard) -> list[TensorSpec]:
        return [output for name in shard.writes for output in outputs_of(self._specs[name], self._scheme)]

    def write_layout(self, out: Path) -> list[str]:
        """Write config.json, and the index if there are several shards. Returns their names."""
        files = {
            "config.json": self._source.config | {"quantization_config": self._scheme.quantization_config()}
        }
        if len(self.shards) > 1:
            placed = [(spec, shard.name) for shard in self.shards for spec in self.outputs(shard)]
            files[INDEX_FILE] = {
                "metadata": {"total_size": sum(spec.nbytes for spec, _ in placed)},
                "weight_map": {spec.name: file for spec, file in placed},
            }
        for name, content in files.items():
            (out / name).write_text(json.dumps(content, indent=2) + "\n")
        return list(files)

    def write_shard(self, shard: Shard, out: Path) -> None:
        earlier = self.shards[: self.shards.index(shard)]
        done = sum(self._specs[name].nbytes for other in earlier for name in other.writes)
        total = sum(spec.nbytes for spec in self._specs.values())
        with closing(ShardWriter(out / shard.name, self.outputs(shard))) as writer, torch.inference_mode():
            for step in shard.steps:
                streamed = [
                    name for name in step.writes if not (self.calibrator and families.is_projection(name))
                ]
                stream_tensors(self._source, streamed, self._scheme, writer, self._device)
                if self.calibrator:
                    self.calibrator.take(step, writer)
                done += sum(self._specs[name].nbytes for name in step.writes)
                report("quantize", done, total, "bytes")


def quantize_folder(
    source: Path, out: Path, profile: Profile, device: torch.device, chats: Sequence[Chat] | None = None
) -> None:
    """Write the quantized weights, their index if they are sharded, and config.json. Nothing else."""
    checkpoint = Checkpoint.whole(source)
    headers: dict[str, list[TensorSpec]] = {}
    for tensor in checkpoint.tensors.values():
        headers.setdefault(tensor.path.name, []).append(tensor)
    with explaining_gpu_memory(device):
        quantizer = Quantizer(checkpoint, headers, profile, device, chats)
        out.mkdir(parents=True, exist_ok=True)
        for shard in quantizer.shards:
            quantizer.write_shard(shard, out)
    quantizer.write_layout(out)
