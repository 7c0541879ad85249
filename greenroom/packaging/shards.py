"""A build's shards: what each needs, and the draft that keeps finished ones in the store for a rerun.

Each shard has a receipt, written after it. Without a manifest, the store's upkeep deletes a draft in a day.
"""

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from greenroom.formats.profiles import Damage
from greenroom.formats.schema import FrozenModel
from greenroom.models.intake.weights import Weights
from greenroom.packaging.recipe import Recipe
from greenroom.quantization.layout import Layout
from greenroom.storage.artifacts.artifact import (
    Manifest,
    StoredFile,
    upload_checked,
    weights_prefix,
    write_manifest,
)
from greenroom.storage.artifacts.store import Store
from greenroom.storage.artifacts.upkeep import discard
from greenroom.system.digests import key_of


@dataclass(frozen=True)
class Output:
    name: str
    bytes: int
    sources: tuple[str, ...]


@dataclass(frozen=True)
class ShardPlan:
    name: str
    downloads: tuple[str, ...]
    spent: tuple[str, ...]
    # Room is taken before the downloads start, and comes back in two goes.
    bytes_taken: int
    bytes_spent: int
    bytes_uploaded: int


def shard_plans(weights: Weights, layout: Layout | None, done: Container[str] = ()) -> list[ShardPlan]:
    """With no layout, nothing is quantized."""
    sizes = weights.file_bytes
    if layout is None:
        return [unchanged_shard(name, size) for name, size in sizes.items() if name not in done]
    missing = [shard for shard in layout.shards if shard.name not in done]
    return plan_shards([Output(s.name, layout.file_bytes(s), s.sources) for s in missing], sizes)


def plan_shards(outputs: Sequence[Output], source_bytes: Mapping[str, int]) -> list[ShardPlan]:
    """Each source is downloaded for its first use, and deleted after its last."""
    last_use = {source: output for output in outputs for source in output.sources}
    first_use = {source: output for output in reversed(outputs) for source in output.sources}
    plans = []
    for output in outputs:
        downloads = tuple(source for source in output.sources if first_use[source] is output)
        spent = tuple(source for source in output.sources if last_use[source] is output)
        taken = output.bytes + sum(source_bytes[name] for name in downloads)
        freed = sum(source_bytes[name] for name in spent)
        plans.append(ShardPlan(output.name, downloads, spent, taken, freed, output.bytes))
    return plans


def unchanged_shard(name: str, size: int) -> ShardPlan:
    """A source shard that is uploaded as it is."""
    return ShardPlan(name, (name,), (), bytes_taken=size, bytes_spent=0, bytes_uploaded=size)


def min_scratch_bytes(plans: Sequence[ShardPlan]) -> int:
    """With this much the shards get through, though one after another."""
    held = most = 0
    for shard in plans:
        most = max(most, held + shard.bytes_taken)
        held += shard.bytes_taken - shard.bytes_spent - shard.bytes_uploaded
    return most


class Receipt(FrozenModel):
    file: StoredFile
    # Of the downloads so far that the listing had no hash for: a rerun does not see all of them again.
    source_digests: dict[str, str]
    state_sha256: str
    # The state is that of one tokenizer's and one chat template's tokens, which the weights' key may leave out.
    companions_key: str
    damage: Damage | None
    # The text that the damage, or else the state, is of. None: the measure cannot go on from here.
    damage_text: str | None = None


class Draft:
    def __init__(self, recipe: Recipe, store: Store) -> None:
        # A listing without hashes gives the weights' key only after the last download.
        unhashed = recipe.unhashed
        self.key = key_of("draft", (recipe.work_key, unhashed) if unhashed else recipe.weights_key)
        self._companions_key = key_of([recipe.inputs[name].sha256 for name in recipe.companions])
        self.files: dict[str, StoredFile] = {}
        self._store, self._prefix = store, weights_prefix(self.key)

    def resume(self, shards: Iterable[str]) -> tuple[Receipt | None, bytes]:
        """Check shards until one is missing or damaged. Returns the last good one's receipt and state."""
        last: tuple[Receipt | None, bytes] = (None, b"")
        stored, self.files = self._store.list(self._prefix), {}
        for name in shards:
            key = f"{self._prefix}/{name}"
            try:
                receipt = Receipt.model_validate_json(self._store.read(f"{key}.receipt") or b"")
            except ValidationError:
                break
            if receipt.companions_key != self._companions_key:
                break
            state = self._store.read(f"{key}.state") or b""
            if name not in stored or self._store.digest(key) != receipt.file.sha256:
                break
            if hashlib.sha256(state).hexdigest() != receipt.state_sha256:
                break
            self.files[name], last = receipt.file, (receipt, state)
        return last

    def add_file(self, path: Path) -> None:
        self.files[path.name] = upload_checked(self._store, path, self._prefix)

    def add_shard(
        self,
        path: Path,
        source_digests: dict[str, str],
        state: bytes,
        damage: Damage | None,
        damage_text: str | None,
    ) -> None:
        self.add_file(path)
        if state:
            self._store.write(f"{self._prefix}/{path.name}.state", state)
        receipt = Receipt(
            file=self.files[path.name],
            source_digests=source_digests,
            state_sha256=hashlib.sha256(state).hexdigest(),
            companions_key=self._companions_key,
            damage=damage,
            damage_text=damage_text,
        )
        self._store.write(f"{self._prefix}/{path.name}.receipt", receipt.model_dump_json().encode())

    def publish(self, manifest: Manifest) -> None:
        """The caller holds the lock of the manifest's weights."""
        prefix = weights_prefix(manifest.weights_key)
        discard(self._store, prefix)
        for name in manifest.files:
            self._store.link(f"{self._prefix}/{name}", f"{prefix}/{name}")
        write_manifest(self._store, prefix, manifest)

    def delete(self) -> None:
        self._store.delete(self._prefix)
