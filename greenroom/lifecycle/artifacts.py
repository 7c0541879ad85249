"""Which submissions hold which artifacts. Holding and releasing take the weights' lock, so they never cross."""

import logging

from greenroom.errors import TransientError
from greenroom.lifecycle.marks import Marks
from greenroom.packaging.lookup import stored_artifact
from greenroom.packaging.recipe import Recipe
from greenroom.registry.record import Record, Status
from greenroom.registry.registry import Registry
from greenroom.store.artifact import Artifact, artifact_prefix, weights_prefix
from greenroom.store.factory import open_store
from greenroom.store.upkeep import discard

logger = logging.getLogger(__name__)

HOLDING: tuple[Status, ...] = ("pending", "deployed", "inactive")


def is_cached(record: Record) -> bool:
    """Whether it is a reject that nobody has wanted, whose artifact stays only while the cache has room."""
    is_wanted = record.has_shipped or record.pinned or record.forced_by or record.crowning or record.standing
    return record.status == "inactive" and record.verdict == "reject" and not (is_wanted or record.runs)


def held_artifacts(records: list[Record]) -> list[Artifact]:
    """In whichever store, since two spellings of a place, as through a link, may be one store."""
    return [
        record.artifact
        for record in records
        if record.artifact and record.status in HOLDING and not is_cached(record)
    ]


def hold_artifact(registry: Registry, record: Record, recipe: Recipe) -> Record:
    store = open_store(record.settings)
    with store.lock(recipe.weights_key):
        manifest = stored_artifact(recipe, store)
        if manifest is None:
            raise TransientError("The artifact was deleted while this run needed it. Submit again.")
        Marks(registry, store).put(recipe)
        artifact = Artifact(
            uri=store.uri(artifact_prefix(recipe.artifact_key)),
            bytes=sum(file.bytes for file in manifest.files.values()),
            key=recipe.artifact_key,
            weights_key=recipe.weights_key,
        )
        return registry.set(record.submission_id, artifact=artifact, damage=manifest.damage)


def release_artifact(registry: Registry, record: Record) -> None:
    """Delete a torn-down submission's artifact and weights, each unless another submission or registry has it."""
    if (artifact := record.artifact) is None:
        return
    store = open_store(record.settings)
    marks = Marks(registry, store)
    with store.lock(artifact.weights_key):
        needed = {
            other.artifact.key
            for other in registry.using_weights(artifact.weights_key)
            if other.artifact and other.status in HOLDING
        }
        if marks.has_anothers(store.list(weights_prefix(artifact.weights_key))):
            logger.warning(
                "The artifact of %s stays, as another registry uses its weights.", record.submission_id
            )
            if not needed:
                marks.withdraw(artifact.weights_key)
            return
        if artifact.key not in needed:
            discard(store, artifact_prefix(artifact.key))
        if not needed:
            discard(store, weights_prefix(artifact.weights_key))
