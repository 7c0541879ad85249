"""A draft: the shards of an unfinished build, kept in the store so that a rerun can take it up.

Each shard has a receipt, written after it. Without a manifest, the store's upkeep deletes a draft in a day.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from greenroom.digests import key_of
from greenroom.packaging.recipe import Recipe
from greenroom.quantization.profiles import Damage
from greenroom.schema import Value
from greenroom.store.artifact import weights_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import Manifest, StoredFile, upload_checked, write_manifest
from greenroom.store.upkeep import discard


class Receipt(Value):
    file: StoredFile
    # Of the downloads so far that the listing had no hash for: a rerun does not see all of them again.
    source_digests: dict[str, str]
    state_sha256: str
    # The state is that of one tokenizer's and one chat template's tokens, which the weights' key may leave out.
    companions_key: str
    damage: Damage | None


class Draft:
    def __init__(self, recipe: Recipe, store: Store) -> None:
        # A listing without hashes gives the weights' key only after the last download.
        unhashed = recipe.unhashed
        self.key = key_of("draft", (recipe.work_key, unhashed) if unhashed else recipe.weights_key)
        self._companions_key = key_of([recipe.inputs[name].sha256 for name in recipe.companions])
        self.files: dict[str, StoredFile] = {}
        self._store, self._prefix = store, weights_prefix(self.key)

    def take_up(self, shards: Iterable[str]) -> tuple[Receipt | None, bytes]:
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
        self, path: Path, source_digests: dict[str, str], state: bytes, damage: Damage | None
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
