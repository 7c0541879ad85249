"""Measuring the damage of stored weights again, for a tokenizer or chat template that they have not met."""

import logging
from functools import partial

from greenroom.errors import TransientError
from greenroom.formats.profiles import Damage
from greenroom.models.intake.inspection import read_weights
from greenroom.models.intake.weights import Weights
from greenroom.packaging.artifacts import stored_weights
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import SharedMemoryFullError, scratch_folder
from greenroom.packaging.shards import min_scratch_bytes, parcels_of
from greenroom.packaging.transfers import Steps, TransferPipeline
from greenroom.quantization.layout import Layout
from greenroom.settings.target import TargetSettings
from greenroom.storage.artifacts.artifact import weights_prefix, write_manifest
from greenroom.storage.artifacts.store import Store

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
    from greenroom.quantization.quantize import ShardStream
    from greenroom.system.devices import choose_device

    layout = Layout(weights.config, weights.headers, recipe.profile)
    shard_plans, lasting, damage = parcels_of(weights, layout), weights.lasting_bytes, None
    least, most = (
        lasting + min_scratch_bytes(shard_plans),
        lasting + sum(shard_plan.bytes_taken for shard_plan in shard_plans),
    )
    with scratch_folder(owner, least, most, target, avoid_memory=avoid_memory) as scratch:

        def fetch(name: str) -> None:
            steps.run("download", weights.shard_of[name], partial(weights.fetch, name, scratch.source))

        for name in weights.lasting:
            steps.run("download", name, partial(recipe.download, name, scratch.source))
        weights.normalize_layout(scratch.source)
        layout.write(scratch.built)
        with TransferPipeline(shard_plans, scratch.room - lasting, fetch) as transfer_pipeline:
            stream = ShardStream(scratch.source, scratch.built, layout, choose_device(target.device))
            for shard_plan in transfer_pipeline:
                key, path = (
                    f"{weights_prefix(recipe.weights_key)}/{shard_plan.name}",
                    scratch.built / shard_plan.name,
                )
                steps.run("download", f"stored {shard_plan.name}", partial(store.download, key, path))
                damage = steps.run("damage", shard_plan.name, partial(stream.measure, shard_plan.name))
                for name in shard_plan.spent:
                    (scratch.source / name).unlink()
                transfer_pipeline.upload_in_background(shard_plan, path.unlink)
    assert damage
    return damage
