"""The store that settings describe."""

from pathlib import Path

from greenroom.settings import Settings
from greenroom.storage.artifacts.folder import FolderStore
from greenroom.storage.artifacts.store import Store


def open_store(settings: Settings) -> Store:
    """Nothing is contacted until the store is used."""
    store = settings.store.resolved()
    if store.type == "folder":
        return FolderStore(Path(str(store.path)))
    # boto3 takes as long to import as a whole `greenroom list`.
    from greenroom.storage.artifacts.s3.store import S3Store

    return S3Store(store)
