"""The files that a profile makes of a model, known from its headers before any weight moves. Needs no torch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from greenroom.errors import BadInputError
from greenroom.quantization import families
from greenroom.quantization.headers import TensorSpec, size_of_file
from greenroom.quantization.plan import choose_scheme, outputs_of, refusals
from greenroom.quantization.profiles import Profile
from greenroom.quantization.shards import Shard, plan_shards
from greenroom.quantization.weight_files import INDEX_FILE, index_of


class Layout:
    def __init__(
        self, config: dict[str, Any], headers: Mapping[str, Sequence[TensorSpec]], profile: Profile
    ) -> None:
        """`headers` has the tensors of each source file."""
        self.inputs = {spec.name: spec for specs in headers.values() for spec in specs}
        shapes = {name: spec.shape for name, spec in self.inputs.items()}
        if reasons := refusals(config, shapes, profile):
            raise BadInputError(" ".join(reasons))
        for spec in self.inputs.values():
            if families.is_projection(spec.name) and spec.dtype not in ("BF16", "F16", "F32"):
                raise BadInputError(
                    f"{spec.name} is {spec.dtype}. Save the model in bfloat16, float16 or float32."
                )
        self.scheme = choose_scheme(shapes, profile)
        self.shards = plan_shards({spec.name: file for file, specs in headers.items() for spec in specs})
        self._config = config | {"quantization_config": self.scheme.quantization_config()}

    def outputs(self, shard: Shard) -> list[TensorSpec]:
        return [output for name in shard.writes for output in outputs_of(self.inputs[name], self.scheme)]

    def file_bytes(self, shard: Shard) -> int:
        return size_of_file(self.outputs(shard))

    def write(self, out: Path) -> list[str]:
        """Write config.json, and the index if there are several shards. Returns their names."""
        files = {"config.json": self._config}
        if len(self.shards) > 1:
            files[INDEX_FILE] = index_of({shard.name: self.outputs(shard) for shard in self.shards})
        for name, content in files.items():
            (out / name).write_text(json.dumps(content, indent=2) + "\n")
        return list(files)
