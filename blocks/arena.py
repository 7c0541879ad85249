from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.settings.arena import ArenaSettings


class ArenaBlock(SettingsBlock, ArenaSettings):
    """How Greenroom rates, promotes and retires submissions. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Arena"

    def settings(self) -> ArenaSettings:
        return self._build(ArenaSettings)
