"""The store that settings describe."""

from pathlib import Path

from greenroom.settings import Settings
from greenroom.store.base import Store
from greenroom.store.folder import FolderStore


def open_store(settings: Settings) -> Store:
    return FolderStore(Path(str(settings.resolved().store.path)))
