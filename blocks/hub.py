from pydantic import Field, SecretStr

from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.hub.settings import HubSettings


class HubBlock(SettingsBlock, HubSettings):
    """How Greenroom uses the Hugging Face Hub. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Hub"

    token: SecretStr | None = Field(None, description="For private and gated models. Empty: HF_TOKEN.")

    def settings(self) -> HubSettings:
        return self._build(HubSettings)
