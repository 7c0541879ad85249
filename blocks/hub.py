from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from pydantic import Field, SecretStr

from greenroom.blocks.base import BLOCK_NAME, EDITABLE, SettingsBlock
from greenroom.settings.hub import HubSettings


class HubBlock(SettingsBlock, HubSettings):
    """How Greenroom uses the Hugging Face Hub. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Hub"

    token: SecretStr | None = Field(None, description="For private and gated models. Empty: HF_TOKEN.")

    @classmethod
    def saved_token(cls) -> SecretStr | None:
        """Without loading the block, so that one which is not valid can still be replaced."""
        with get_client(sync_client=True) as client:
            try:
                token = client.read_block_document_by_name(BLOCK_NAME, cls.get_block_type_slug()).data.get(
                    "token"
                )
            except ObjectNotFound:
                return None
        return SecretStr(token) if token else None

    def settings(self) -> HubSettings:
        return self._build(HubSettings)
