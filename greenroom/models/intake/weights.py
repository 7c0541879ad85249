"""An original's weights as the rest of Greenroom sees them: config.json and plain safetensors files."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from greenroom.checkpoints.headers import INDEX_FILE, SINGLE_FILE, TensorSpec, index_of, size_of_file
from greenroom.models.hub.source import CONFIG
from greenroom.models.intake.adapter import MergedTensor
from greenroom.models.intake.source_model import SourceModel


@dataclass(frozen=True)
class Weights:
    original: SourceModel
    config: dict[str, Any]
    is_config_changed: bool
    # Of each plain file, in the order of the original's shards.
    headers: dict[str, list[TensorSpec]]
    # The tensors that are not simply the original's.
    merged_tensors: dict[str, MergedTensor]

    @property
    def is_as_pushed(self) -> bool:
        return not (self.is_config_changed or self.original.is_rewritten)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {spec.name: spec.shape for specs in self.headers.values() for spec in specs}

    @property
    def lasting(self) -> tuple[str, ...]:
        """The downloads that must be in the folder before the first shard, and stay there."""
        return self.original.small + (self.original.files.shards if self.original.base else ())

    @property
    def lasting_bytes(self) -> int:
        """The room that is taken beside the plain files."""
        inputs = self.original.inputs
        return sum(inputs[name].bytes for name in self.original.small) + self.original.staging_bytes

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """The original's file that each plain file is made from."""
        return dict(zip(self.headers, self.original.shards, strict=True))

    @cached_property
    def file_bytes(self) -> dict[str, int]:
        if not self.original.is_rewritten:
            inputs = self.original.inputs
            return {name: inputs[name].bytes for name in self.headers}
        return {name: size_of_file(specs) for name, specs in self.headers.items()}

    def normalize_layout(self, folder: Path) -> list[str]:
        """Make the downloaded config and index those of the plain files, and return their names."""
        documents = {CONFIG: self.config} if self.is_config_changed else {}
        has_index = list(self.headers) != [SINGLE_FILE]
        if has_index and self.original.is_rewritten:
            documents[INDEX_FILE] = index_of(self.headers)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")
        return [CONFIG, INDEX_FILE] if has_index else [CONFIG]

    def fetch(self, name: str, folder: Path) -> str:
        """Put a plain file beside the lasting ones. Returns the SHA-256 of the shard that it was made from."""
        original, shard = self.original, self.shard_of[name]
        sha256 = original.download(shard, folder)
        if original.is_rewritten:
            from greenroom.models.intake.rewriting import rewrite_shard

            tensors = [self.merged_tensors.get(s.name) or MergedTensor(s, s.name) for s in self.headers[name]]
            adapter, staged = folder / original.files.shards[0], folder / f".{name}.rewritten"
            rewrite_shard(folder / shard, staged, tensors, adapter if original.base else None)
            (folder / shard).unlink()
            staged.replace(folder / name)
        return sha256

    def fetch_all(self, folder: Path) -> None:
        """The whole model, as transformers loads it."""
        for name in self.lasting:
            self.original.download(name, folder)
        kept = {*self.normalize_layout(folder), *self.original.companions}
        for name in self.headers:
            self.fetch(name, folder)
        for name in set(self.lasting) - kept:
            (folder / name).unlink()
