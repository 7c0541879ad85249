from pydantic import Field, SecretStr

from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.settings.hub import HubSettings


class HubBlock(SettingsBlock, HubSettings):
    """How Greenroom uses the Hugging Face Hub. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Hub"

    token: SecretStr | None = Field(None, description="For private and gated models. Empty: HF_TOKEN.")

    @classmethod
    def saved_token(cls) -> SecretStr | None:
        token = (saved := cls.saved_document()) and saved.data.get("token")
        return SecretStr(token) if token else None

    def settings(self) -> HubSettings:
        return self._build(HubSettings)
