from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from greenroom import clients
from greenroom.blocks.base import EDITABLE, SettingsBlock, named_block
from greenroom.settings.target import TargetSettings


class TargetBlock(SettingsBlock, TargetSettings):
    """Where Greenroom runs jobs and services. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Target"

    def settings(self) -> TargetSettings:
        return self._build(TargetSettings)


@clients.supplies(TargetSettings)
def _kubernetes_client(settings: TargetSettings) -> AbstractAsyncContextManager[Any]:
    # This import takes seconds, which only those who name such a block should pay.
    from prefect_kubernetes import KubernetesCredentials

    credentials = named_block(KubernetesCredentials, str(settings.credentials), "target.credentials")

    @asynccontextmanager
    async def session() -> AsyncIterator[Any]:
        async with credentials.get_client("core") as core:
            yield core.api_client

    return session()
