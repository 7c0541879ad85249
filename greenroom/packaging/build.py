"""Building a recipe's weights into the store: download, quantize, measure and upload, shard by shard."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.formats.profiles import Damage
from greenroom.models.intake.inspection import read_weights
from greenroom.models.intake.weights import Weights
from greenroom.packaging import artifacts
from greenroom.packaging.damage import measure_stored_weights
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import Scratch, SharedMemoryFullError, scratch_folder
from greenroom.packaging.shards import Draft, ShardPlan, min_scratch_bytes, parcels_of
from greenroom.packaging.transfers import Runner, Steps, TransferPipeline
from greenroom.quantization.layout import Layout
from greenroom.settings.target import TargetSettings
from greenroom.storage.artifacts.artifact import Manifest
from greenroom.storage.artifacts.store import Store

if TYPE_CHECKING:
    from greenroom.quantization.quantize import ShardStream

logger = logging.getLogger(__name__)


class Build:
    def __init__(
        self, recipe: Recipe, store: Store, target: TargetSettings, runner: Runner, *, refresh: bool
    ) -> None:
        self._recipe, self._store, self._target, self._refresh = recipe, store, target, refresh
        self._steps, self._draft = Steps(runner), Draft(recipe, store)
        self._unhashed: set[str] = set()
        self._digests: dict[str, str] = {}
        self._damage: Damage | None = None

    def run(self, owner: str) -> None:
        with self._store.lock(self._draft.key):
            self._recipe = artifacts.with_known_digests(
                self._recipe, self._store
            )  # We may have waited for a twin.
            self._unhashed = set(self._recipe.unhashed)
            if self._refresh:
                self._draft.delete()
            is_whole = not self._is_stored() and self._fill_draft(owner)
            if self._unhashed:
                artifacts.remember_digests(self._identified(), self._store)
            if is_whole:
                self._publish()
            else:
                logger.info("The store has these weights already")
            self._draft.delete()
        recipe = self._identified()
        if artifacts.lacks_damage(recipe, artifacts.stored_weights(recipe, self._store)):
            measure_stored_weights(recipe, self._store, self._target, self._steps, owner)

    def _fill_draft(self, owner: str) -> bool:
        """False if the weights turn out to be in the store."""
        profile = self._recipe.profile
        weights = self._steps.run("download", "headers", partial(read_weights, self._recipe))
        layout = None if profile == "none" else Layout(weights.config, weights.headers, profile)
        try:
            return self._resume(owner, weights, layout, avoid_memory=False)
        except SharedMemoryFullError:
            return self._resume(owner, weights, layout, avoid_memory=True)

    def _resume(self, owner: str, weights: Weights, layout: Layout | None, *, avoid_memory: bool) -> bool:
        shards = [shard.name for shard in layout.shards] if layout else list(weights.headers)
        receipt, state = self._draft.resume(shards)
        if receipt:
            self._digests, self._damage = dict(receipt.source_digests), receipt.damage
            logger.info("Resuming: the store has %d of the %d shards", len(self._draft.files), len(shards))
        shard_plans, lasting = parcels_of(weights, layout, done=self._draft.files), weights.lasting_bytes
        least, most = (
            lasting + min_scratch_bytes(shard_plans),
            lasting + sum(shard_plan.bytes_taken for shard_plan in shard_plans),
        )
        with scratch_folder(owner, least, most, self._target, avoid_memory=avoid_memory) as scratch:
            for name in weights.lasting:
                self._download(name, partial(self._recipe.download, name, scratch.source))
            self._add_layout_files(weights, layout, scratch)
            with TransferPipeline(
                shard_plans, scratch.room - lasting, partial(self._fetch, weights, scratch)
            ) as transfer_pipeline:
                # Loading torch and transformers takes seconds, which the first download fills.
                stream = self._open_stream(layout, scratch, state) if layout and shard_plans else None
                for shard_plan in transfer_pipeline:
                    if self._unhashed and self._is_stored():
                        return False
                    state = self._convert(shard_plan, stream, scratch)
                    transfer_pipeline.upload_in_background(
                        shard_plan,
                        partial(self._upload, scratch.built / shard_plan.name, state, self._damage),
                    )
        return True

    def _add_layout_files(self, weights: Weights, layout: Layout | None, scratch: Scratch) -> None:
        folder, names = scratch.source, weights.normalize_layout(scratch.source)
        if layout:
            folder, names = scratch.built, layout.write(scratch.built)
        for name in names:
            self._steps.run("upload", name, partial(self._draft.add_file, folder / name))

    def _open_stream(self, layout: Layout, scratch: Scratch, state: bytes) -> "ShardStream":
        from greenroom.quantization.quantize import ShardStream
        from greenroom.system.devices import choose_device, describe_device

        device = choose_device(self._target.device)
        logger.info("Quantizing on %s", describe_device(device))
        stream = ShardStream(scratch.source, scratch.built, layout, device)
        if state:
            stream.restore(state)
        return stream

    def _fetch(self, weights: Weights, scratch: Scratch, name: str) -> None:
        self._download(weights.shard_of[name], partial(weights.fetch, name, scratch.source))

    def _download(self, name: str, work: Callable[[], str]) -> None:
        digest = self._steps.run("download", name, work)
        if name in self._unhashed:
            self._digests = self._digests | {name: digest}  # A new dict, as other threads read this one.

    def _convert(self, shard_plan: ShardPlan, stream: "ShardStream | None", scratch: Scratch) -> bytes:
        """Returns the state that a rerun needs in order to go on from here."""
        if stream is None:
            from greenroom.quantization.rounding import require_finite_shard

            require_finite_shard(scratch.source / shard_plan.name)
            (scratch.source / shard_plan.name).rename(scratch.built / shard_plan.name)
            return b""
        self._steps.run("quantize", shard_plan.name, partial(stream.quantize, shard_plan.name))
        self._damage = self._steps.run("damage", shard_plan.name, partial(stream.measure, shard_plan.name))
        for name in shard_plan.spent:
            (scratch.source / name).unlink()
        return b"" if self._damage else stream.state()

    def _upload(self, path: Path, state: bytes, damage: Damage | None) -> None:
        self._steps.run(
            "upload", path.name, partial(self._draft.add_shard, path, self._digests, state, damage)
        )
        path.unlink()

    def _identified(self) -> Recipe:
        return self._recipe.with_digests(self._digests)

    def _is_stored(self) -> bool:
        """Where the listing has no hashes, this can turn true with the last download."""
        if self._refresh or len(self._digests) < len(self._unhashed):
            return False
        return artifacts.stored_weights(self._identified(), self._store) is not None

    def _publish(self) -> None:
        recipe = self._identified()
        manifest = Manifest(
            weights_key=recipe.weights_key,
            profile=recipe.profile,
            damage=self._damage,
            damage_by_tokenizer={recipe.tokenizer_key: self._damage} if self._damage else {},
            files=self._draft.files,
            steps=self._steps.account(),
        )
        with self._store.lock(recipe.weights_key):
            if not self._is_stored():
                self._draft.publish(manifest)
