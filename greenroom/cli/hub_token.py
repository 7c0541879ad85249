"""The Hub block's token, for commands that otherwise need no Prefect."""

from greenroom.cli.hosting.connection import prefect_api
from greenroom.registry.platform import LastSeen


def use_hub_token(seen: LastSeen) -> None:
    """A secret is never in the registry, so where the block has one this starts Prefect."""
    if seen.has_hub_token:
        with prefect_api():
            from greenroom.blocks.platform import load_hub

            load_hub()
