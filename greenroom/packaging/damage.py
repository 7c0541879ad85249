"""Measuring the damage of stored weights again, for a tokenizer or chat template that they have not met."""

import logging
from functools import partial

from greenroom.errors import TransientError
from greenroom.intake.survey import read_weights
from greenroom.intake.weights import Weights
from greenroom.packaging.conveyor import Conveyor
from greenroom.packaging.lookup import stored_weights
from greenroom.packaging.parcels import least_room, parcels_of
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import SharedMemoryFullError, scratch_folder
from greenroom.packaging.steps import Steps
from greenroom.quantization.layout import Layout
from greenroom.quantization.profiles import Damage
from greenroom.settings.target import TargetSettings
from greenroom.store.artifact import weights_prefix
from greenroom.store.base import Store
from greenroom.store.manifest import write_manifest

logger = logging.getLogger(__name__)


def measure_stored_weights(
    recipe: Recipe, store: Store, target: TargetSettings, steps: Steps, owner: str
) -> None:
    """Nothing is quantized or uploaded. The result joins the weights' manifest."""
    logger.info("The store has these weights. Measuring their damage with this tokenizer and chat template")
    weights = steps.run("download", "headers", partial(read_weights, recipe))
    measure = partial(_measure, recipe, weights, store, target, steps, owner)
    try:
        damage = measure(avoid_memory=False)
    except SharedMemoryFullError:
        damage = measure(avoid_memory=True)
    with store.lock(recipe.weights_key):
        if (manifest := stored_weights(recipe, store)) is None:
            raise TransientError("The weights were deleted while this run needed them. Submit again.")
        known = manifest.damage_by_tokenizer | {recipe.tokenizer_key: damage}
        prefix = weights_prefix(recipe.weights_key)
        write_manifest(store, prefix, manifest.model_copy(update={"damage_by_tokenizer": known}))


def _measure(
    recipe: Recipe,
    weights: Weights,
    store: Store,
    target: TargetSettings,
    steps: Steps,
    owner: str,
    *,
    avoid_memory: bool,
) -> Damage:
    from greenroom.devices import choose_device
    from greenroom.quantization.streaming import ShardStream

    layout = Layout(weights.config, weights.headers, recipe.profile)
    parcels, lasting, damage = parcels_of(weights, layout), weights.lasting_bytes, None
    least, most = lasting + least_room(parcels), lasting + sum(parcel.bytes_taken for parcel in parcels)
    with scratch_folder(owner, least, most, target, avoid_memory=avoid_memory) as scratch:

        def fetch(name: str) -> None:
            steps.run("download", weights.shard_of[name], partial(weights.fetch, name, scratch.source))

        for name in weights.lasting:
            steps.run("download", name, partial(recipe.download, name, scratch.source))
        weights.settle_layout(scratch.source)
        layout.write(scratch.built)
        with Conveyor(parcels, scratch.room - lasting, fetch) as conveyor:
            stream = ShardStream(scratch.source, scratch.built, layout, choose_device(target.device))
            for parcel in conveyor:
                key, path = f"{weights_prefix(recipe.weights_key)}/{parcel.name}", scratch.built / parcel.name
                steps.run("download", f"stored {parcel.name}", partial(store.download, key, path))
                damage = steps.run("damage", parcel.name, partial(stream.measure, parcel.name))
                for name in parcel.spent:
                    (scratch.source / name).unlink()
                conveyor.pass_on(parcel, path.unlink)
    assert damage
    return damage
