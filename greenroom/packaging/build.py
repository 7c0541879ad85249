"""Building a recipe's weights into the store: download, quantize, measure and upload, shard by shard."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.packaging import cache
from greenroom.packaging.conveyor import Conveyor
from greenroom.packaging.draft import Draft
from greenroom.packaging.parts import Output, Part, least_room, plan_parts, unchanged_part
from greenroom.packaging.recipe import Recipe
from greenroom.packaging.scratch import Scratch, scratch_folder
from greenroom.packaging.steps import Runner, Steps
from greenroom.quantization.headers import parse_header
from greenroom.quantization.layout import Layout
from greenroom.quantization.profiles import Damage
from greenroom.store.base import Store
from greenroom.store.manifest import Manifest
from greenroom.targets.settings import TargetSettings

if TYPE_CHECKING:
    from greenroom.quantization.streaming import ShardStream

logger = logging.getLogger(__name__)

_PARALLEL_READS = 8


class Build:
    def __init__(
        self, recipe: Recipe, store: Store, target: TargetSettings, runner: Runner, *, refresh: bool
    ) -> None:
        self._recipe, self._store, self._target, self._refresh = recipe, store, target, refresh
        self._steps, self._draft = Steps(runner), Draft(recipe, store)
        self._digests: dict[str, str] = {}
        self._damage: Damage | None = None

    def run(self, owner: str) -> None:
        with self._store.lock(self._draft.key):
            self._recipe = cache.identified(self._recipe, self._store)  # We may have waited for a twin.
            if self._refresh:
                self._draft.delete()
            is_whole = not self._is_stored() and self._fill_draft(owner)
            if self._recipe.unhashed:
                cache.remember_digests(self._identified(), self._store)
            if is_whole:
                self._publish()
            else:
                logger.info("The store has these weights already")
            self._draft.delete()

    def _fill_draft(self, owner: str) -> bool:
        """False if the weights turn out to be in the store."""
        recipe = self._recipe
        layout = (
            None if recipe.profile == "none" else self._steps.run("download", "headers", self._read_layout)
        )
        shards = [shard.name for shard in layout.shards] if layout else recipe.files.shards
        receipt, state = self._draft.take_up(shards)
        if receipt:
            self._digests, self._damage = dict(receipt.source_digests), receipt.damage
            logger.info("Resuming: the store has %d of the %d shards", len(self._draft.files), len(shards))
        parts = self._missing_parts(layout)
        small = sum(recipe.source.files[name].bytes for name in recipe.files.small)
        least, most = small + least_room(parts), small + sum(part.bytes_taken for part in parts)
        with scratch_folder(owner, least, most, self._target) as scratch:
            for name in recipe.files.small if layout else recipe.files.layout:
                self._download(scratch.source, name)
            self._add_layout_files(layout, scratch)
            with Conveyor(parts, scratch.room - small, partial(self._download, scratch.source)) as conveyor:
                # Loading torch and transformers takes seconds, which the first download fills.
                stream = self._open_stream(layout, scratch, state) if layout and parts else None
                for part in conveyor:
                    if self._is_stored():
                        return False
                    state = self._convert(part, stream, scratch)
                    conveyor.pass_on(
                        part, partial(self._upload, scratch.built / part.name, state, self._damage)
                    )
        return True

    def _read_layout(self) -> Layout:
        source, files = self._recipe.source, self._recipe.files
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            found = pool.map(lambda name: parse_header(Path(name), partial(source.read, name)), files.shards)
            headers = {name: list(header.values()) for name, header in zip(files.shards, found, strict=True)}
        return Layout(json.loads(source.read_whole("config.json")), headers, self._recipe.profile)

    def _missing_parts(self, layout: Layout | None) -> list[Part]:
        sizes = {name: self._recipe.source.files[name].bytes for name in self._recipe.files.shards}
        if layout is None:
            return [
                unchanged_part(name, size) for name, size in sizes.items() if name not in self._draft.files
            ]
        missing = [shard for shard in layout.shards if shard.name not in self._draft.files]
        return plan_parts([Output(s.name, layout.file_bytes(s), s.sources) for s in missing], sizes)

    def _add_layout_files(self, layout: Layout | None, scratch: Scratch) -> None:
        folder = scratch.built if layout else scratch.source
        for name in layout.write(folder) if layout else self._recipe.files.layout:
            self._steps.run("upload", name, partial(self._draft.add_file, folder / name))

    def _open_stream(self, layout: Layout, scratch: Scratch, state: bytes) -> "ShardStream":
        from greenroom.devices import choose_device, describe_device
        from greenroom.quantization.streaming import ShardStream

        device = choose_device(self._target.device)
        logger.info("Quantizing on %s", describe_device(device))
        stream = ShardStream(scratch.source, scratch.built, layout, device)
        if state:
            stream.restore(state)
        return stream

    def _download(self, folder: Path, name: str) -> None:
        digest = self._steps.run("download", name, partial(self._recipe.source.download, name, folder))
        self._digests = self._digests | {name: digest}  # A new dict, as other threads read this one.

    def _convert(self, part: Part, stream: "ShardStream | None", scratch: Scratch) -> bytes:
        """Returns the state that a rerun needs in order to go on from here."""
        if stream is None:
            (scratch.source / part.name).rename(scratch.built / part.name)
            return b""
        self._steps.run("quantize", part.name, partial(stream.quantize, part.name))
        self._damage = self._steps.run("damage", part.name, partial(stream.measure, part.name))
        for name in part.spent:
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
        return not self._refresh and cache.stored_weights(self._identified(), self._store) is not None

    def _publish(self) -> None:
        key, profile, steps = self._identified().weights_key, self._recipe.profile, self._steps.account()
        manifest = Manifest(
            weights_key=key, profile=profile, damage=self._damage, files=self._draft.files, steps=steps
        )
        with self._store.lock(key):
            if not self._is_stored():
                self._draft.publish(manifest)
