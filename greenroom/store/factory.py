"""The store that settings describe."""

from pathlib import Path

from greenroom.settings import Settings
from greenroom.store.base import Store
from greenroom.store.folder import FolderStore


def open_store(settings: Settings) -> Store:
    """Nothing is contacted until the store is used."""
    store = settings.store.resolved()
    if store.type == "folder":
        return FolderStore(Path(str(store.path)))
    # boto3 takes as long to import as a whole `greenroom list`.
    from greenroom.store.s3.store import S3Store

    return S3Store(store)
