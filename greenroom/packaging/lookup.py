"""Finding what the store already has for a recipe."""

import json
from concurrent.futures import ThreadPoolExecutor

from pydantic import TypeAdapter, ValidationError

from greenroom.digests import digest_file, key_of
from greenroom.hub.folder import FolderSource
from greenroom.intake.original import Selection
from greenroom.packaging.recipe import Recipe
from greenroom.store.artifact import artifact_prefix, weights_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import Manifest, read_manifest

_DIGESTS = TypeAdapter(dict[str, str])


def identified(recipe: Recipe, store: Store) -> Recipe:
    """The recipe with every digest that can be had without a download."""
    for selection in recipe.selections:
        recipe = recipe.with_digests(_known_digests(selection, store))
    return recipe


def remember_digests(recipe: Recipe, store: Store) -> None:
    """For a Hub whose listing has no hashes: what a commit's shards hashed to when downloaded."""
    for selection in recipe.selections:
        if selection.source.commit:
            digests = {name: selection.source.files[name].sha256 for name in selection.files.shards}
            store.write(_digests_key(selection), json.dumps(digests).encode())


def stored_weights(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else read_manifest(store, weights_prefix(recipe.weights_key))


def lacks_damage(recipe: Recipe, weights: Manifest | None) -> bool:
    """Whether the weights are stored, but were measured only with another tokenizer or chat template."""
    return bool(weights and weights.damage and recipe.tokenizer_key not in weights.damage_by_tokenizer)


def stored_artifact(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else read_manifest(store, artifact_prefix(recipe.artifact_key))


def _known_digests(selection: Selection, store: Store) -> dict[str, str]:
    source = selection.source
    if not (unhashed := [name for name in selection.files.all if source.files[name].sha256 is None]):
        return {}
    if isinstance(source, FolderSource):
        with ThreadPoolExecutor() as pool:
            return dict(zip(unhashed, pool.map(digest_file, map(source.local_path, unhashed)), strict=True))
    try:
        return _DIGESTS.validate_json(store.read(_digests_key(selection)) or b"{}")
    except ValidationError:  # A damaged note is a miss, and is written again.
        return {}


def _digests_key(selection: Selection) -> str:
    return f"digests/{key_of(selection.identity)}.json"
