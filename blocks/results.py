"""Prefect's results in the store, so that workers on different machines share the cache."""

from prefect.filesystems import WritableFileSystem

from greenroom.blocks.sections import block_client
from greenroom.settings import Settings
from greenroom.settings.store import StoreSettings
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.store import Store
from greenroom.system import clients
from greenroom.system.digests import key_of


class ResultsBlock(WritableFileSystem):
    """Task results under `results/` in Greenroom's store. Greenroom saves this block itself."""

    _block_type_name = "Greenroom Results"

    # prefect-aws's S3Bucket would need a copy of the keys, to join them with the store's own endpoint.
    store: StoreSettings

    # Prefect declares these as async, but calls them with `_sync=True`, and takes a plain result either way.
    def read_path(self, path: str, _sync: bool = True) -> bytes:  # type: ignore[override]
        if (data := self._open().read(f"results/{path}")) is None:
            raise ValueError(f"There is no result {path}.")
        return data

    def write_path(self, path: str, content: bytes, _sync: bool = True) -> None:  # type: ignore[override]
        self._open().write(f"results/{path}", content)

    def _open(self) -> Store:
        clients.set_supplier(block_client)  # Prefect may read a result outside any flow of ours.
        return open_store(Settings(store=self.store))


def result_storage(store: StoreSettings) -> ResultsBlock | None:
    """None, which is Prefect's own storage, for a store that is a folder on this machine."""
    if store.type == "folder":
        return None
    # Prefect takes only a saved block. One for each set of settings, so that no run changes another's.
    block = ResultsBlock(store=store)
    block.save(key_of(store.model_dump())[:12], overwrite=True, _sync=True)  # type: ignore[call-arg]
    return block
