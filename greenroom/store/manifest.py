"""A manifest lists what is under a prefix. It is written last: without one, nothing is there."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from greenroom.quantization.profiles import Damage, Profile
from greenroom.schema import Value
from greenroom.stages import Stage
from greenroom.store.base import Store

MANIFEST = "greenroom.json"


class StoredFile(Value):
    bytes: int
    sha256: str


class Manifest(Value):
    format_version: Literal[1] = 1
    weights_key: str
    profile: Profile
    damage: Damage | None
    # Weights are shared among tokenizers and chat templates, and their damage is measured with each.
    damage_by_tokenizer: dict[str, Damage] = Field(default_factory=dict)
    files: dict[str, StoredFile]
    # How the weights were built: download, quantize, upload.
    steps: tuple[Stage, ...] = ()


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
