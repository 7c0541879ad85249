"""From stored weights to an artifact. No weight moves, so this needs no job."""

import tempfile
from pathlib import Path

from greenroom.errors import TransientError
from greenroom.packaging.full_disk import explaining_full_disk
from greenroom.packaging.lookup import stored_weights
from greenroom.packaging.recipe import Recipe
from greenroom.store.artifact import artifact_prefix, weights_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import upload_checked, write_manifest
from greenroom.store.upkeep import ASSEMBLY_LOCK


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
            own = {name: upload_checked(store, Path(folder, name), prefix) for name in recipe.companions}
            damage = weights.damage_by_tokenizer.get(recipe.tokenizer_key)
            details = {"files": weights.files | own, "damage": damage, "damage_by_tokenizer": {}}
            write_manifest(store, prefix, weights.model_copy(update=details))
