"""Which submissions hold which artifacts. Holding and releasing take the weights' lock, so they never cross."""

from greenroom.errors import TransientError
from greenroom.packaging.lookup import stored_artifact
from greenroom.packaging.recipe import Recipe
from greenroom.registry.record import Record, Status
from greenroom.registry.registry import Registry
from greenroom.store.artifact import Artifact, artifact_prefix, weights_prefix
from greenroom.store.factory import open_store
from greenroom.store.upkeep import discard

HOLDING: tuple[Status, ...] = ("pending", "deployed", "inactive")


def held_artifacts(records: list[Record], store_location: str) -> list[Artifact]:
    return [
        record.artifact
        for record in records
        if record.artifact and record.status in HOLDING and record.settings.store.location == store_location
    ]


def hold_artifact(registry: Registry, record: Record, recipe: Recipe) -> Record:
    store = open_store(record.settings)
    with store.lock(recipe.weights_key):
        manifest = stored_artifact(recipe, store)
        if manifest is None:
            raise TransientError("The artifact was deleted while this run needed it. Submit again.")
        artifact = Artifact(
            uri=store.uri(artifact_prefix(recipe.artifact_key)),
            bytes=sum(file.bytes for file in manifest.files.values()),
            key=recipe.artifact_key,
            weights_key=recipe.weights_key,
        )
        return registry.set(record.submission_id, artifact=artifact, damage=manifest.damage)


def release_artifact(registry: Registry, record: Record) -> None:
    """Delete a torn-down submission's artifact and weights, each unless another submission needs it."""
    if (artifact := record.artifact) is None:
        return
    store = open_store(record.settings)
    with store.lock(artifact.weights_key):
        needed = held_artifacts(registry.using_weights(artifact.weights_key), record.settings.store.location)
        if artifact not in needed:
            discard(store, artifact_prefix(artifact.key))
        if not needed:
            discard(store, weights_prefix(artifact.weights_key))
