from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.targets.settings import TargetSettings


class TargetBlock(SettingsBlock, TargetSettings):
    """Where Greenroom runs jobs and services. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Target"

    def settings(self) -> TargetSettings:
        return self._build(TargetSettings)
