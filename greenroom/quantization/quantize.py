"""Quantizing a model, one output shard at a time."""

import json
from contextlib import closing
from pathlib import Path

import torch

from greenroom.errors import BadInputError
from greenroom.progress import report
from greenroom.quantization.checkpoint import Checkpoint, ShardWriter
from greenroom.quantization.headers import INDEX_FILE
from greenroom.quantization.plan import choose_scheme, outputs_of, refusals
from greenroom.quantization.profiles import Profile
from greenroom.quantization.rounding import stream_tensors
from greenroom.quantization.shards import index_json, plan_shards
from greenroom.quantization.workers import explaining_gpu_memory


def quantize_folder(source: Path, out: Path, profile: Profile, device: torch.device) -> None:
    """Write the quantized weights, their index if they are sharded, and config.json. Nothing else."""
    if profile == "none":
        raise BadInputError("The profile none quantizes nothing. Choose another.")
    checkpoint = Checkpoint.from_folder(source)
    tensors = checkpoint.tensors
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if reasons := refusals(checkpoint.config, shapes, profile):
        raise BadInputError(" ".join(reasons))
    scheme = choose_scheme(shapes, profile)
    shards = plan_shards({name: str(tensor.path) for name, tensor in tensors.items()})
    outputs = {s.name: [o for name in s.tensors for o in outputs_of(tensors[name], scheme)] for s in shards}
    out.mkdir(parents=True, exist_ok=True)
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    for shard in shards:
        with (
            closing(ShardWriter(out / shard.name, outputs[shard.name])) as writer,
            explaining_gpu_memory(device),
        ):
            for step in shard.steps:
                stream_tensors(checkpoint, step.tensors, scheme, writer, device)
                done += sum(tensors[name].nbytes for name in step.tensors)
                report("quantize", done, total, "bytes")
    if len(shards) > 1:
        weight_map = {spec.name: file for file, specs in outputs.items() for spec in specs}
        size = sum(spec.nbytes for specs in outputs.values() for spec in specs)
        (out / INDEX_FILE).write_text(index_json(weight_map, size))
    config = checkpoint.config | {"quantization_config": scheme.quantization_config()}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
