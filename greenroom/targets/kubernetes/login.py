"""A client for the cluster: from the block that settings name, else as any Kubernetes program finds one."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration

from greenroom.clients import from_block
from greenroom.settings.target import TargetSettings

Session = AbstractAsyncContextManager[ApiClient]


def log_in(settings: TargetSettings) -> Session:
    """Reads the credentials anew, so logging in again renews a token."""
    session: Session = from_block(settings) if settings.credentials else _from_environment()
    return session


@asynccontextmanager
async def _from_environment() -> AsyncIterator[ApiClient]:
    configuration = Configuration()
    if os.environ.get("KUBERNETES_SERVICE_HOST") and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(configuration)
    else:
        files = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        await config.load_kube_config(files, client_configuration=configuration, persist_config=False)
    async with ApiClient(configuration) as client:
        yield client
