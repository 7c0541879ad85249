"""The cache: what the store has, and no submission holds. It is kept so that a later run finds its work done.

A run marks weights as used before it counts on them. Marking and freeing both take the weights' lock, so a run
either finds its weights gone and builds them, or keeps them until it holds its artifact.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from greenroom.errors import GreenroomError, TransientError
from greenroom.formats.profiles import Damage
from greenroom.formats.units import format_bytes
from greenroom.packaging.artifacts import lacks_damage, stored_artifact, stored_damage, stored_weights
from greenroom.packaging.recipe import Recipe
from greenroom.pipeline.lifecycle import runs
from greenroom.settings import Settings
from greenroom.storage.artifacts.artifact import (
    ARTIFACTS,
    MANIFEST,
    WEIGHTS,
    Artifact,
    artifact_prefix,
    read_manifest,
    weights_prefix,
)
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.store import Store, StoredObject
from greenroom.storage.artifacts.upkeep import discard, objects_by_key
from greenroom.storage.records.record import Record, Status
from greenroom.storage.registry.choices import read_choice
from greenroom.storage.registry.platform import is_paused, last_seen, registry_id
from greenroom.storage.registry.registry import Registry
from greenroom.system.users import AUTOMATIC

logger = logging.getLogger(__name__)

# The store's clock is not the registry's.
_CLOCK_SKEW = timedelta(minutes=5)


HOLDING: tuple[Status, ...] = ("pending", "deployed", "inactive")


# A file beside the weights, whose name ends in a registry's id. It holds the model's name.
_MARK = ".used-by-"


@dataclass(frozen=True)
class Entry:
    """One set of weights and the artifacts made from it, less whatever a submission holds."""

    weights_key: str
    model: str
    # What freeing it gives back.
    bytes: int
    used: datetime
    # In the order of deletion.
    prefixes: tuple[str, ...]
    # Only that registry knows whether its submissions need these.
    is_another_registrys: bool


class Cache:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._store = registry, open_store(settings)
        self._location = settings.store.resolved().location
        self._marks = Marks(registry, self._store)

    def note_use(self, recipe: Recipe) -> None:
        if recipe.unhashed:
            return
        with self._store.lock(recipe.weights_key):
            if self._store.read(f"{weights_prefix(recipe.weights_key)}/{MANIFEST}"):
                self._marks.put(recipe)

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        weights, artifacts = (objects_by_key(self._store, kind) for kind in (WEIGHTS, ARTIFACTS))
        held = held_artifacts(self._registry.records(*HOLDING))
        weights_of = {artifact.key: artifact.weights_key for artifact in held}
        made_from: dict[str, dict[str, dict[str, StoredObject]]] = defaultdict(dict)
        for key, objects in artifacts.items():
            if key not in weights_of and (manifest := read_manifest(self._store, artifact_prefix(key))):
                made_from[manifest.weights_key][artifact_prefix(key)] = objects
        entries, held_weights = [], set(weights_of.values())
        for key in made_from.keys() | (weights.keys() - held_weights):
            own, free = weights.get(key, {}), made_from[key]
            if key not in held_weights:
                free[weights_prefix(key)] = own
            going = [stored for each in free.values() for stored in each.values()]
            entries.append(
                Entry(
                    weights_key=key,
                    model=self._marks.model(key, own) or ("unknown" if MANIFEST in own else "unfinished"),
                    bytes=_bytes_of(going, staying=own.values() if key in held_weights else ()),
                    used=max(stored.modified for stored in (*going, *own.values())),
                    prefixes=tuple(free),
                    is_another_registrys=self._marks.has_anothers(own),
                )
            )
        return sorted(entries, key=lambda entry: (entry.used, entry.weights_key))

    def shrink(self, most_bytes: float, *, dry_run: bool = False) -> list[tuple[Entry, str | None]]:
        """Free the least recently used until the rest fits. Each entry comes with why it stays, or None."""
        entries, outcomes = self.entries(), []
        total = sum(entry.bytes for entry in entries if not entry.is_another_registrys)
        for entry in entries:
            if entry.is_another_registrys:
                why: str | None = "another registry uses it"
                if not dry_run:
                    self._disown(entry)
            elif most_bytes and total <= most_bytes:
                why = "within the bound"
            elif not (why := self._free(entry, dry_run)):
                total -= entry.bytes
            outcomes.append((entry, why))
        return outcomes

    def trim(self, most_gb: float) -> list[str]:
        """Keep within the bound. Returns what was freed, in words."""
        freed = [entry for entry, why_kept in self.shrink(most_gb * 1e9) if not why_kept]
        return [f"Freed {format_bytes(e.bytes)} of the cache (store.cache_gb): {e.model}" for e in freed]

    def _free(self, entry: Entry, dry_run: bool) -> str | None:
        with self._store.lock(entry.weights_key, wait=False) as is_idle:
            if not is_idle or self._is_wanted(entry) or not (dry_run or self._tear_down_rejects(entry)):
                return "a run may need it"
            for prefix in () if dry_run else entry.prefixes:
                discard(self._store, prefix)
        return None

    def _disown(self, entry: Entry) -> None:
        """Or each of two registries would keep it for the other, for ever."""
        prefix = weights_prefix(entry.weights_key)
        if prefix in entry.prefixes and self._marks.has_own(self._store.list(prefix)):
            with self._store.lock(entry.weights_key, wait=False) as is_idle:
                if is_idle and not self._is_wanted(entry) and not self._rejects(entry):
                    self._marks.withdraw(entry.weights_key)

    def _rejects(self, entry: Entry) -> list[Record]:
        return [
            record
            for record in self._registry.using_weights(entry.weights_key)
            if record.artifact
            and record.status in HOLDING
            and record.settings.store.location == self._location
            if artifact_prefix(record.artifact.key) in entry.prefixes
        ]

    def _tear_down_rejects(self, entry: Entry) -> bool:
        """Before their artifact goes. False if one has been pinned or activated at the last instant."""

        def change(record: Record) -> Record:
            why = "it was rejected, and the cache was freed (store.cache_gb, or `greenroom gc`)"
            return record.moved_to("torndown", by=AUTOMATIC, why=why) if is_cached(record) else record

        return all(
            self._registry.update(r.submission_id, change).status == "torndown" for r in self._rejects(entry)
        )

    def _is_wanted(self, entry: Entry) -> bool:
        """Asked under the lock, since a run may have come to want it after it was listed."""
        objects = self._store.list(weights_prefix(entry.weights_key))
        used = max([entry.used, *(stored.modified for stored in objects.values())])
        if used > entry.used or self._marks.has_anothers(objects) != entry.is_another_registrys:
            return True
        if any(r.timestamp - _CLOCK_SKEW < used for r in self._registry.records("pending") if not r.artifact):
            return True
        if any(began - _CLOCK_SKEW < used for began in self._choices_under_way()):
            return True
        holders = held_artifacts(self._registry.using_weights(entry.weights_key))
        needed = {p for a in holders for p in (artifact_prefix(a.key), weights_prefix(a.weights_key))}
        return not needed.isdisjoint(entry.prefixes)

    def _choices_under_way(self) -> list[datetime]:
        """When each began. No record holds the artifacts of its candidates."""
        return [read_choice(self._registry, name).timestamp for name in runs.live_choices(self._registry)]


def trim_after(registry: Registry, submission_id: str) -> None:
    """Apply the bound if a run has just added to the cache. Without a worker, no reaper comes until the next run."""
    record = registry.get(submission_id)
    if record.status == "failed" or is_cached(record):
        trim(registry)


def trim(registry: Registry) -> None:
    if is_paused(registry):
        return
    settings = last_seen(registry).settings
    try:
        for freed in Cache(registry, settings).trim(settings.store.cache_gb):
            logger.info("%s", freed)
    except GreenroomError as error:
        logger.warning("Could not look after the cache: %s", error)


def _bytes_of(objects: list[StoredObject], staying: Iterable[StoredObject]) -> int:
    """Hard links to one file count once, and not at all while one of them stays."""
    files = {stored.inode: stored.bytes for stored in objects if stored.inode}
    for stored in staying:
        files.pop(stored.inode or 0, None)
    return sum(files.values()) + sum(stored.bytes for stored in objects if not stored.inode)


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


def built_artifact(settings: Settings, recipe: Recipe, uri: str) -> tuple[Artifact, Damage | None]:
    store = open_store(settings)
    manifest, weights = stored_artifact(recipe, store), stored_weights(recipe, store)
    if manifest is None or weights is None or lacks_damage(recipe, weights):
        raise TransientError("The artifact was deleted while this run needed it. Submit again.")
    size = sum(file.bytes for file in manifest.files.values())
    artifact = Artifact(uri=uri, bytes=size, key=recipe.artifact_key, weights_key=recipe.weights_key)
    return artifact, stored_damage(recipe, weights)


def hold_artifact(registry: Registry, record: Record, recipe: Recipe, uri: str) -> Record:
    store = open_store(record.settings)
    with store.lock(recipe.weights_key):
        artifact, damage = built_artifact(record.settings, recipe, uri)
        Marks(registry, store).put(recipe)
        return registry.set(record.submission_id, artifact=artifact, damage=damage)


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


class Marks:
    """Whoever puts or withdraws one holds the weights' lock."""

    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry, self._store = registry, store

    def put(self, recipe: Recipe) -> None:
        model = f"{recipe.source.location} {recipe.profile}"
        self._store.write(f"{weights_prefix(recipe.weights_key)}/{self._own}", model.encode())

    def withdraw(self, weights_key: str) -> None:
        self._store.delete(f"{weights_prefix(weights_key)}/{self._own}")

    def has_own(self, files: Iterable[str]) -> bool:
        return self._own in files

    def has_anothers(self, files: Iterable[str]) -> bool:
        return any(name.startswith(_MARK) and name != self._own for name in files)

    def model(self, weights_key: str, files: Iterable[str]) -> str | None:
        mark = next((name for name in files if name.startswith(_MARK)), None)
        name = self._store.read(f"{weights_prefix(weights_key)}/{mark}") if mark else None
        return name.decode(errors="replace") if name else None

    @cached_property
    def _own(self) -> str:
        return _MARK + registry_id(self._registry)
