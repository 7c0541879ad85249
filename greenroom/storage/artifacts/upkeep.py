"""Checking an artifact before it is used, and deleting what is damaged or unfinished."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from greenroom.errors import GreenroomError
from greenroom.storage.artifacts import artifact
from greenroom.storage.artifacts.artifact import MANIFEST, Artifact, Manifest, StoredFile, weights_prefix
from greenroom.storage.artifacts.store import KEEP_UNFINISHED, Store, StoredObject
from greenroom.system.digests import digest_file
from greenroom.system.home import make_folder

ASSEMBLY_LOCK = "assembly"
# As `key_of` makes them. What has another name is someone else's, even in our folder.
_OUR_KEY = re.compile(r"[0-9a-f]{32}")


def verify(store: Store, stored: Artifact) -> None:
    """Refuse an artifact whose bytes have changed, and make it a cache miss."""
    prefix = artifact.artifact_prefix(stored.key)
    manifest = _whole_manifest(store, prefix)
    for name, file in manifest.files.items():
        if store.digest(f"{prefix}/{name}") != file.sha256:
            raise _discard_damaged(store, prefix, manifest, name)


def fetch_artifact(store: Store, uri: str, folder: Path) -> None:
    """Every file is checked against the manifest. One that the folder already has is not fetched again."""
    prefix = artifact.artifact_prefix(uri.rstrip("/").rpartition("/")[2])
    manifest = _whole_manifest(store, prefix)
    make_folder(folder)
    for name, file in manifest.files.items():
        # One bad copy may be the network's doing. Two mean that what is stored is bad.
        tries = (_fetch(store, f"{prefix}/{name}", folder / name, file) for _ in range(2))
        if not _is_copy(folder / name, file) and not any(tries):
            raise _discard_damaged(store, prefix, manifest, name)


def discard(store: Store, prefix: str) -> None:
    store.delete(f"{prefix}/{MANIFEST}")
    store.delete(prefix)


def discard_unfinished(store: Store) -> list[str]:
    """Delete what killed runs left half written, and return its keys. What is being written is locked."""
    gone = []
    with store.lock(ASSEMBLY_LOCK, wait=False) as is_idle:
        for key in _unfinished(store, artifact.ARTIFACTS) if is_idle else ():
            gone.append(artifact.artifact_prefix(key))
            store.delete(gone[-1])
    for key in _unfinished(store, artifact.WEIGHTS):
        with store.lock(key, wait=False) as is_idle:
            for stale in _stale(weights_prefix(key), store.list(weights_prefix(key))) if is_idle else ():
                gone.append(stale)
                store.delete(stale)
    return gone + store.tidy()


def objects_by_key(store: Store, kind: str) -> dict[str, dict[str, StoredObject]]:
    """The files of each of our weights, or of each of our artifacts, from one listing."""
    found: dict[str, dict[str, StoredObject]] = defaultdict(dict)
    for path, stored in store.list(kind).items():
        key, _, name = path.partition("/")
        if _OUR_KEY.fullmatch(key):
            found[key][name] = stored
    return dict(found)


def _whole_manifest(store: Store, prefix: str) -> Manifest:
    if manifest := artifact.read_manifest(store, prefix):
        return manifest
    raise GreenroomError(
        f"The artifact {store.uri(prefix)} is gone or incomplete. Resubmit to build it again."
    )


def _discard_damaged(store: Store, prefix: str, manifest: Manifest, name: str) -> GreenroomError:
    """The weights go too, if the file is one of theirs. Returns the error to raise."""
    discard(store, prefix)
    if name in store.list(weights := weights_prefix(manifest.weights_key)):
        discard(store, weights)
    return GreenroomError(
        f"{name} in {store.uri(prefix)} did not match its checksum, so the artifact was deleted. "
        "Resubmit to build it again."
    )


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


def _unfinished(store: Store, kind: str) -> list[str]:
    return [key for key, objects in objects_by_key(store, kind).items() if MANIFEST not in objects]


def _stale(prefix: str, objects: dict[str, StoredObject]) -> list[str]:
    if MANIFEST in objects:
        return []
    cut_off = [name for name in objects if name.endswith(".partial")]
    oldest_kept = datetime.now(UTC) - KEEP_UNFINISHED
    if all(stored.modified < oldest_kept or name in cut_off for name, stored in objects.items()):
        return [prefix]
    return [f"{prefix}/{name}" for name in cut_off]
