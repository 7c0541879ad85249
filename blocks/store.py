from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.store.settings import StoreSettings


class StoreBlock(SettingsBlock, StoreSettings):
    """Where Greenroom keeps artifacts. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Store"

    def settings(self) -> StoreSettings:
        return self._build(StoreSettings)
