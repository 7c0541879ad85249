"""Finding what the store already has for a recipe."""

import json
from concurrent.futures import ThreadPoolExecutor

from greenroom.digests import digest_file, key_of
from greenroom.hub.folder import FolderSource
from greenroom.packaging.recipe import Recipe
from greenroom.store.artifact import artifact_prefix, weights_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import Manifest, read_manifest


def identified(recipe: Recipe, store: Store) -> Recipe:
    """The recipe with every digest that can be had without a download."""
    source, unhashed = recipe.source, recipe.unhashed
    if not unhashed:
        return recipe
    if isinstance(source, FolderSource):
        with ThreadPoolExecutor() as pool:
            digests = pool.map(digest_file, map(source.local_path, unhashed))
            return recipe.with_digests(dict(zip(unhashed, digests, strict=True)))
    return recipe.with_digests(json.loads(store.read(_digests_key(recipe)) or "{}"))


def remember_digests(recipe: Recipe, store: Store) -> None:
    """For a Hub whose listing has no hashes: what this commit's shards hashed to when downloaded."""
    digests = {name: recipe.source.files[name].sha256 for name in recipe.files.shards}
    store.write(_digests_key(recipe), json.dumps(digests).encode())


def stored_weights(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else read_manifest(store, weights_prefix(recipe.weights_key))


def stored_artifact(recipe: Recipe, store: Store) -> Manifest | None:
    return None if recipe.unhashed else read_manifest(store, artifact_prefix(recipe.artifact_key))


def _digests_key(recipe: Recipe) -> str:
    source = recipe.source
    return f"digests/{key_of(source.location.lower(), source.commit, source.subfolder)}.json"
