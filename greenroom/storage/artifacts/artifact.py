"""An artifact: weights, which commits can share, with one commit's own small files.

weights/KEY/      what a job builds: shards, their index and config.json
artifacts/KEY/    links to those, and the tokenizer, chat template and generation config
"""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from greenroom.formats.profiles import Damage, Profile
from greenroom.formats.schema import FrozenModel
from greenroom.storage.artifacts.store import Store
from greenroom.storage.records.stages import Stage

WEIGHTS = "weights"
ARTIFACTS = "artifacts"
MANIFEST = "greenroom.json"


class Artifact(FrozenModel):
    uri: str
    bytes: int
    key: str
    weights_key: str


class StoredFile(FrozenModel):
    bytes: int
    sha256: str


class Manifest(FrozenModel):
    format_version: Literal[1] = 1
    weights_key: str
    profile: Profile
    # For people: as it was known when this was written, on the text that it names.
    damage: Damage | None
    # Of weights, by a recipe's `damage_key`. They are measured with each tokenizer, chat template and text.
    damages: dict[str, Damage] = Field(default_factory=dict)
    files: dict[str, StoredFile]
    # How the weights were built: download, quantize, upload.
    steps: tuple[Stage, ...] = ()


def weights_prefix(key: str) -> str:
    return f"{WEIGHTS}/{key}"


def artifact_prefix(key: str) -> str:
    return f"{ARTIFACTS}/{key}"


def read_manifest(store: Store, prefix: str) -> Manifest | None:
    """The manifest, if it is whole and every file that it lists is there."""
    try:
        manifest = Manifest.model_validate_json(store.read(f"{prefix}/{MANIFEST}") or b"")
    except ValidationError:
        return None
    sizes = {name: stored.bytes for name, stored in store.list(prefix).items()}
    return manifest if all(sizes.get(name) == file.bytes for name, file in manifest.files.items()) else None


def write_manifest(store: Store, prefix: str, manifest: Manifest) -> None:
    store.write(f"{prefix}/{MANIFEST}", manifest.model_dump_json(indent=2).encode())


def upload_checked(store: Store, path: Path, prefix: str) -> StoredFile:
    return StoredFile(bytes=path.stat().st_size, sha256=store.upload(path, f"{prefix}/{path.name}"))
