from greenroom.arena.settings import ArenaSettings
from greenroom.blocks.base import EDITABLE, SettingsBlock


class ArenaBlock(SettingsBlock, ArenaSettings):
    """How Greenroom rates, promotes and retires submissions. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Arena"

    def settings(self) -> ArenaSettings:
        return self._build(ArenaSettings)
