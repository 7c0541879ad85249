"""Which registries use a set of weights. Several may share one store, and none can ask another."""

from collections.abc import Iterable
from functools import cached_property

from greenroom.packaging.recipe import Recipe
from greenroom.registry.platform import registry_id
from greenroom.registry.registry import Registry
from greenroom.store.artifact import weights_prefix
from greenroom.store.base import Store

# A file beside the weights, whose name ends in a registry's id. It holds the model's name.
_MARK = ".used-by-"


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
