"""The blocks together: loading them for a run, and saving them from a platform file."""

import logging
import os

from prefect.blocks.system import Secret
from pydantic import SecretStr

from greenroom.blocks import ArenaBlock, EvaluationBlock, HubBlock, StoreBlock, TargetBlock
from greenroom.blocks.base import SettingsBlock
from greenroom.errors import BadInputError
from greenroom.platform_file import PlatformFile
from greenroom.registry.platform import LastSeen, last_seen, note_blocks, registry_id
from greenroom.registry.registry import Registry
from greenroom.settings import Settings

logger = logging.getLogger(__name__)

_BLOCKS: dict[str, type[SettingsBlock]] = {
    "hub": HubBlock,
    "store": StoreBlock,
    "target": TargetBlock,
    "evaluation": EvaluationBlock,
    "arena": ArenaBlock,
}


def load_settings(registry: Registry) -> Settings:
    """The saved blocks, or the defaults. The registry keeps a copy for commands that do not start Prefect."""
    hub = load_hub()
    settings = Settings(
        hub=hub.settings(),
        store=StoreBlock.saved_or_default().settings(),
        target=TargetBlock.saved_or_default().settings(),
        evaluation=EvaluationBlock.saved_or_default().settings(),
        arena=ArenaBlock.saved_or_default().settings(),
    )
    if settings.target.type == "kubernetes" and not settings.target.installation:
        labelled = settings.target.model_copy(update={"installation": registry_id(registry)})
        settings = settings.model_copy(update={"target": labelled})
    note_blocks(registry, LastSeen(settings=settings, has_hub_token=bool(hub.token)))
    return settings


def settings_or_last_seen(registry: Registry) -> Settings:
    """For upkeep, which must go on while someone corrects a block."""
    try:
        return load_settings(registry)
    except BadInputError as error:
        logger.warning("%s", error)
        return last_seen(registry).settings


def load_hub() -> HubBlock:
    """Also puts the block's token where the Hub client, and every child process, looks for one."""
    hub = HubBlock.saved_or_default()
    if hub.token:
        os.environ["HF_TOKEN"] = hub.token.get_secret_value()
    return hub


def register_block_types() -> None:
    for block in _BLOCKS.values():
        block.register_type_and_schema(_sync=True)  # type: ignore[call-arg]


def save_blocks(file: PlatformFile) -> None:
    """A section replaces its block, but for a token that it does not name. Other blocks stay as they are."""
    token = _secret(file.token_secret) if file.token_secret else HubBlock.saved_token()
    blocks = []
    for section in file.sections:
        secrets = {"token": token} if section == "hub" else {}
        blocks.append(_BLOCKS[section](**getattr(file.settings, section).model_dump(), **secrets))
        blocks[-1].settings()  # It may name a block that is missing, and then nothing is saved.
    for block in blocks:
        block.save_as_default()


def _secret(name: str) -> SecretStr:
    try:
        return SecretStr(str(Secret.load(name, _sync=True).get()))  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise BadInputError(
            f"hub.token names the secret block {name!r}, which Prefect does not have. Create it in Prefect's UI."
        ) from None
