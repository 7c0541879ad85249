from typing import Self

from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.settings.arena import ArenaSettings

_TEARDOWN = "teardown_after_hours"


class ArenaBlock(SettingsBlock, ArenaSettings):
    """How Greenroom rates, promotes and retires submissions. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Arena"

    @classmethod
    def saved_or_default(cls) -> Self:
        """A block that was saved while teardown was on by default, and has that default, is migrated."""
        block = super().saved_or_default()
        if block.teardown_after_hours and (saved := cls.saved_document()) and saved.block_schema:
            field = saved.block_schema.fields.get("properties", {}).get(_TEARDOWN, {})
            if field.get("default") == block.teardown_after_hours:
                block = block.model_copy(update={_TEARDOWN: 0})
                block.save_as_default()
        return block

    def settings(self) -> ArenaSettings:
        return self._build(ArenaSettings)
