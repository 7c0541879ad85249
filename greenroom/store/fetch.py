"""Bringing an artifact out of the store, to a folder that an engine can load."""

from pathlib import Path

from greenroom.digests import digest_file
from greenroom.home import make_folder
from greenroom.store.artifact import artifact_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import StoredFile
from greenroom.store.upkeep import discard_damaged, whole_manifest


def fetch_artifact(store: Store, uri: str, folder: Path) -> None:
    """Every file is checked against the manifest. One that the folder already has is not fetched again."""
    prefix = artifact_prefix(uri.rstrip("/").rpartition("/")[2])
    manifest = whole_manifest(store, prefix)
    make_folder(folder)
    for name, file in manifest.files.items():
        # One bad copy may be the network's doing. Two mean that what is stored is bad.
        if not _is_copy(folder / name, file) and not any(
            _fetch(store, f"{prefix}/{name}", folder / name, file) for _ in range(2)
        ):
            raise discard_damaged(store, prefix, manifest, name)


def _fetch(store: Store, key: str, path: Path, file: StoredFile) -> bool:
    partial = path.with_name(f".{path.name}.partial")
    try:
        store.download(key, partial)
        if is_good := _is_copy(partial, file):
            partial.replace(path)
        return is_good
    finally:
        partial.unlink(missing_ok=True)


def _is_copy(path: Path, file: StoredFile) -> bool:
    return path.is_file() and path.stat().st_size == file.bytes and digest_file(path) == file.sha256
