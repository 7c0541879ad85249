"""The blocks together: loading them for a run, and saving them from a platform file."""

import logging
import os
from typing import Any

from prefect.blocks.system import Secret
from pydantic import SecretStr

from greenroom.blocks import ArenaBlock, EvaluationBlock, HubBlock, StoreBlock, TargetBlock
from greenroom.blocks.sections import SettingsBlock
from greenroom.errors import BadInputError
from greenroom.formats.schema import parse
from greenroom.settings import Settings
from greenroom.settings.platform_file import PlatformFile
from greenroom.storage.registry.platform import LastSeen, last_seen, note_blocks, registry_id
from greenroom.storage.registry.registry import Registry

logger = logging.getLogger(__name__)

Values = dict[str, Any]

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


def save_blocks(file: PlatformFile) -> tuple[Values, Values]:
    """Save a block for each section, and return their values before and after. The token shows only as changed."""
    saved_token = HubBlock.saved_token()
    token = _secret(file.token_secret) if file.token_secret else saved_token
    blocks, before, after = [], {}, {}
    for section in file.sections:
        kind, defaults = _BLOCKS[section], getattr(Settings(), section)
        saved = document.data if (document := kind.saved_document()) else {}
        before[section] = _with_defaults(saved, defaults.model_dump(mode="json"))
        values = file.section_over(section, before[section])
        what = f"The section {section}, with the saved values that it leaves out"
        settings = parse(type(defaults), values, what)
        after[section] = settings.model_dump(mode="json")
        blocks.append(kind(**settings.model_dump(), **({"token": token} if section == "hub" else {})))
        blocks[-1].settings()  # It may name a block that is missing, and then nothing is saved.
    for block in blocks:
        block.save_as_default()
    if token != saved_token:
        before["hub"]["token"] = saved_token and "(hidden)"
        after["hub"]["token"] = f"(that of {file.token_secret})"
    return before, after


def _with_defaults(saved: Values, defaults: Values) -> Values:
    """A block that an earlier release saved lacks the newer keys."""
    return {
        key: _with_defaults(saved[key], default)
        if default and isinstance(default, dict) and isinstance(saved.get(key), dict)
        else saved.get(key, default)
        for key, default in defaults.items()
    }


def _secret(name: str) -> SecretStr:
    try:
        return SecretStr(str(Secret.load(name, _sync=True).get()))  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise BadInputError(
            f"hub.token names the secret block {name!r}, which Prefect does not have. Create it in Prefect's UI."
        ) from None
