"""The work of a package job on one recipe, a shard at a time. flows/package_job.py puts it in order."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from greenroom.errors import GreenroomError, TransientError
from greenroom.formats.profiles import PROFILES, Damage
from greenroom.models.intake.weights import Weights, read_weights
from greenroom.packaging import artifacts
from greenroom.packaging.recipe import JobSpec, Recipe
from greenroom.packaging.scratch import Scratch, scratch_folder
from greenroom.packaging.shards import Draft, ShardPlan, min_scratch_bytes, shard_plans
from greenroom.packaging.transfers import TransferPipeline
from greenroom.quantization.chats import DamageText
from greenroom.quantization.layout import Layout
from greenroom.storage.artifacts.artifact import Manifest, weights_prefix, write_manifest
from greenroom.storage.artifacts.store import Store
from greenroom.storage.records.stages import Stage

if TYPE_CHECKING:
    from greenroom.quantization.quantize import ShardStream

logger = logging.getLogger(__name__)

Step = Literal["download", "quantize", "damage", "upload"]
# Given a file's name and the function that moves it, calls that function until it succeeds.
Transfer = Callable[[str, Callable[[], Any]], Any]


class Build:
    _scratch: Scratch
    _transfers: TransferPipeline
    _stream: "ShardStream"

    def __init__(
        self,
        spec: JobSpec,
        store: Store,
        download: Transfer,
        upload: Transfer,
        text: DamageText | None = None,
    ) -> None:
        text = text or DamageText.built_in()
        if text.name != spec.recipe.damage_text:
            raise GreenroomError(
                "The package job runs another version of Greenroom than the flow. Use one version for both."
            )
        self._spec, self._recipe, self._store, self._text = spec, spec.recipe, store, text
        self._download_task, self._upload_task = download, upload
        self._steps, self._draft = _StepTimes(), Draft(spec.recipe, store)
        self._unhashed: set[str] = set()
        self._digests: dict[str, str] = {}
        self._damage: Damage | None = None
        self._is_whole = False
        # False where a rerun cannot take the measure up. It then follows on the stored shards.
        self.measures = True

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Of two jobs for the same weights, the second waits here, and then finds them stored."""
        with self._store.lock(self._draft.key):
            self._recipe = artifacts.with_known_digests(self._recipe, self._store)
            self._unhashed = set(self._recipe.unhashed)
            if self._spec.refresh:
                self._draft.delete()
            yield

    def is_stored(self) -> bool:
        """Where the listing has no hashes, this can turn true with the last download."""
        if self._spec.refresh or len(self._digests) < len(self._unhashed):
            return False
        return artifacts.stored_weights(self._hashed_recipe, self._store) is not None

    def lacks_damage(self) -> bool:
        recipe = self._hashed_recipe
        return artifacts.lacks_damage(recipe, artifacts.stored_weights(recipe, self._store))

    @property
    def quantizes(self) -> bool:
        return self._layout is not None

    @contextmanager
    def missing_shards(self, *, on_disk: bool) -> Iterator[Iterator[ShardPlan]]:
        """Those that no earlier attempt has finished, each as soon as its sources are downloaded."""
        weights, layout = self._weights, self._layout
        names = [shard.name for shard in layout.shards] if layout else list(weights.headers)
        receipt, state = self._draft.resume(names)
        self.measures = not receipt or receipt.damage_text == self._text.name
        self._damage = receipt.damage if receipt and self.measures else None
        if receipt:
            self._digests = dict(receipt.source_digests)
            logger.info("Resuming: the store has %d of the %d shards", len(self._draft.files), len(names))
        plans = shard_plans(weights, layout, done=self._draft.files)
        with self._working_on(plans, on_disk) as files:
            for path in files:
                self._upload(path.name, partial(self._draft.add_file, path))
            with self._transfers:
                if layout and plans:  # Loading torch takes seconds, which the first download fills.
                    logger.info("Quantizing on %s", self._open_stream(layout, state))
                yield self._until_stored()

    @contextmanager
    def stored_shards(self, *, on_disk: bool) -> Iterator[Iterator[ShardPlan]]:
        """Each beside its sources, for a first look at tokens that it has not met, or else for the second."""
        assert self._layout
        recipe = self._hashed_recipe
        whole = bool(artifacts.stored_damage(recipe, artifacts.stored_weights(recipe, self._store)))
        if whole:
            logger.info("The damage is close to its bound, so all %d chats are read", len(self._text.chats))
        else:
            logger.info("Measuring the damage of the stored weights with this text and tokenizer")
        with self._working_on(shard_plans(self._weights, self._layout), on_disk), self._transfers:
            self._open_stream(self._layout, whole=whole)
            yield self._with_stored_output()

    def quantize(self, shard: str) -> None:
        with self._steps.timing("quantize", shard):
            self._stream.quantize(shard)

    def measure_damage(self, shard: str) -> None:
        """The last shard gives the figure."""
        with self._steps.timing("damage", shard):
            self._damage = self._stream.measure(shard)

    def keep_unchanged(self, shard: str) -> None:
        from greenroom.quantization.rounding import require_finite_shard

        require_finite_shard(self._scratch.source / shard)
        (self._scratch.source / shard).rename(self._scratch.built / shard)

    def upload_in_background(self, shard: ShardPlan) -> None:
        def upload() -> None:
            self._upload(shard.name, partial(self._draft.add_shard, path, self._digests, state, damage, text))
            path.unlink()

        path, damage = self._scratch.built / shard.name, self._damage
        # With this, a rerun goes on from here.
        state = self._stream.state() if self.quantizes and not damage else b""
        text = self._text.name if self.measures and (damage or not self._text.is_private) else None
        self._delete_spent_sources(shard)
        self._transfers.upload_in_background(shard, upload)

    def publish(self) -> None:
        recipe = self._hashed_recipe
        if self._unhashed:
            artifacts.remember_digests(recipe, self._store)
        if self._is_whole:
            manifest = Manifest(
                weights_key=recipe.weights_key,
                profile=recipe.profile,
                damage=self._damage,
                damages={recipe.damage_key: self._damage} if self._damage else {},
                files=self._draft.files,
                steps=self._steps.as_stages(),
            )
            with self._store.lock(recipe.weights_key):
                if not self.is_stored():
                    self._draft.publish(manifest)
        else:
            logger.info("The store has these weights already")
        self._draft.delete()

    def publish_damage(self) -> None:
        recipe = self._hashed_recipe
        with self._store.lock(recipe.weights_key):
            if (manifest := artifacts.stored_weights(recipe, self._store)) is None:
                raise TransientError("The weights were deleted while this run needed them. Submit again.")
            assert self._damage
            # Another job may have read more meanwhile.
            earlier = artifacts.stored_damage(recipe, manifest)
            if earlier is None or self._damage.unread_chats < earlier.unread_chats:
                known = {"damages": manifest.damages | {recipe.damage_key: self._damage}}
                write_manifest(
                    self._store, weights_prefix(recipe.weights_key), manifest.model_copy(update=known)
                )

    @property
    def _hashed_recipe(self) -> Recipe:
        return self._recipe.with_digests(self._digests)

    @cached_property
    def _weights(self) -> Weights:
        weights: Weights = self._download("headers", partial(read_weights, self._recipe))
        return weights

    @cached_property
    def _layout(self) -> Layout | None:
        weights, profile = self._weights, self._recipe.profile
        return Layout(weights.config, weights.headers, profile) if PROFILES[profile].quantizes else None

    @contextmanager
    def _working_on(self, plans: list[ShardPlan], on_disk: bool) -> Iterator[list[Path]]:
        """Opens the scratch folder, and yields the small files that go with the shards."""
        spec, weights, lasting = self._spec, self._weights, self._weights.lasting_bytes
        least, most = lasting + min_scratch_bytes(plans), lasting + sum(plan.bytes_taken for plan in plans)
        with scratch_folder(spec.owner, least, most, spec.settings.target, avoid_memory=on_disk) as scratch:
            self._scratch = scratch
            self._transfers = TransferPipeline(plans, scratch.room - lasting, self._download_source)
            for name in weights.lasting:
                self._download(name, partial(self._recipe.download, name, scratch.source))
            folder, names = scratch.source, weights.normalize_layout(scratch.source)
            if self._layout:
                folder, names = scratch.built, self._layout.write(scratch.built)
            yield [folder / name for name in names]

    def _open_stream(self, layout: Layout, state: bytes = b"", *, whole: bool = False) -> str:
        """Returns the device's name."""
        from greenroom.quantization.quantize import ShardStream
        from greenroom.system.devices import choose_device, describe_device

        device = choose_device(self._spec.settings.target.device)
        self._stream = ShardStream(
            self._scratch.source, self._scratch.built, layout, device, self._text, whole=whole
        )
        if state:
            self._stream.restore(state)
        return describe_device(device)

    def _until_stored(self) -> Iterator[ShardPlan]:
        for shard in self._transfers:
            if self._unhashed and self.is_stored():
                return
            yield shard
        self._is_whole = True

    def _with_stored_output(self) -> Iterator[ShardPlan]:
        prefix = weights_prefix(self._hashed_recipe.weights_key)
        for shard in self._transfers:
            key, path = f"{prefix}/{shard.name}", self._scratch.built / shard.name
            self._download(f"stored {shard.name}", partial(self._store.download, key, path))
            yield shard
            self._delete_spent_sources(shard)
            self._transfers.upload_in_background(shard, path.unlink)

    def _delete_spent_sources(self, shard: ShardPlan) -> None:
        for name in shard.spent:
            (self._scratch.source / name).unlink()

    def _download_source(self, name: str) -> None:
        self._download(self._weights.shard_of[name], partial(self._weights.fetch, name, self._scratch.source))

    def _download(self, name: str, fetch: Callable[[], Any]) -> Any:
        result = self._download_task(name, self._steps.timing("download", name)(fetch))
        if name in self._unhashed:
            self._digests = self._digests | {name: result}  # A new dict, as other threads read this one.
        return result

    def _upload(self, name: str, send: Callable[[], None]) -> None:
        self._upload_task(name, self._steps.timing("upload", name)(send))


class _StepTimes:
    """Steps overlap, so each one's time is the time that it was busy, and they add up to more than the build's."""

    def __init__(self) -> None:
        self._seconds: defaultdict[Step, float] = defaultdict(float)
        self._attempts: dict[Step, Counter[str]] = {step: Counter() for step in get_args(Step)}

    @contextmanager
    def timing(self, step: Step, file: str) -> Iterator[None]:
        self._attempts[step][file] += 1
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[step] += time.monotonic() - start

    def as_stages(self) -> tuple[Stage, ...]:
        return tuple(
            Stage(name=step, seconds=round(self._seconds[step], 2), attempts=max(attempts.values()))
            for step, attempts in self._attempts.items()
            if attempts
        )
