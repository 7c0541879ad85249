"""Finding what the store has for a recipe, and assembling its artifact. No weight moves, so this needs no job."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from greenroom.errors import TransientError
from greenroom.formats.profiles import PROFILES, Damage
from greenroom.models.hub.source import FolderSource
from greenroom.models.intake.source_model import SourceFiles
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import explaining_full_disk
from greenroom.storage.artifacts import artifact
from greenroom.storage.artifacts.artifact import Manifest, artifact_prefix, weights_prefix
from greenroom.storage.artifacts.store import Store
from greenroom.storage.artifacts.upkeep import ASSEMBLY_LOCK
from greenroom.system.digests import digest_file, key_of

_DIGESTS = TypeAdapter(dict[str, str])


def with_known_digests(recipe: Recipe, store: Store) -> Recipe:
    """The recipe with every digest that can be had without a download."""
    for pinned in recipe.source_files:
        recipe = recipe.with_digests(_known_digests(pinned, store))
    return recipe


def remember_digests(recipe: Recipe, store: Store) -> None:
    """For a Hub whose listing has no hashes: what a commit's shards hashed to when downloaded."""
    for pinned in recipe.source_files:
        if pinned.source.commit:
            digests = {name: pinned.source.files[name].sha256 for name in pinned.files.shards}
            store.write(_digests_key(pinned), json.dumps(digests).encode())


def stored_weights(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else artifact.read_manifest(store, weights_prefix(recipe.weights_key))


def stored_damage(recipe: Recipe, weights: Manifest | None) -> Damage | None:
    return weights.damages.get(recipe.damage_key) if weights else None


def lacks_damage(recipe: Recipe, weights: Manifest | None) -> bool:
    """Whether the weights are stored, but have not met these tokens, or too few of them for the bound."""
    if weights is None or not PROFILES[recipe.profile].quantizes:
        return False
    if (damage := stored_damage(recipe, weights)) is None:
        return True
    return recipe.damage_bound is not None and damage.needs_second_look(recipe.damage_bound)


def stored_artifact(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else artifact.read_manifest(store, artifact_prefix(recipe.artifact_key))


def assemble(recipe: Recipe, store: Store) -> None:
    with (
        explaining_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="greenroom-") as folder,
    ):
        for name in recipe.companions:
            recipe.download(name, Path(folder))
        with store.lock(recipe.weights_key), store.lock(ASSEMBLY_LOCK):
            weights, prefix = stored_weights(recipe, store), artifact_prefix(recipe.artifact_key)
            if weights is None:
                raise TransientError("The weights were deleted while this run needed them. Submit again.")
            for name in weights.files:
                store.link(f"{weights_prefix(recipe.weights_key)}/{name}", f"{prefix}/{name}")
            own = {
                name: artifact.upload_checked(store, Path(folder, name), prefix) for name in recipe.companions
            }
            details = {"files": weights.files | own, "damage": stored_damage(recipe, weights), "damages": {}}
            artifact.write_manifest(store, prefix, weights.model_copy(update=details))


def _known_digests(pinned: SourceFiles, store: Store) -> dict[str, str]:
    source = pinned.source
    if not (unhashed := [name for name in pinned.files.all if source.files[name].sha256 is None]):
        return {}
    if isinstance(source, FolderSource):
        with ThreadPoolExecutor() as pool:
            return dict(zip(unhashed, pool.map(digest_file, map(source.local_path, unhashed)), strict=True))
    try:
        return _DIGESTS.validate_json(store.read(_digests_key(pinned)) or b"{}")
    except ValidationError:  # A damaged note is a miss, and is written again.
        return {}


def _digests_key(pinned: SourceFiles) -> str:
    return f"digests/{key_of(pinned.identity)}.json"
