"""The blocks together: loading them for a run, and saving them from a platform file."""

import logging
import os
import re
from contextlib import suppress
from typing import Any

import httpx
from prefect.blocks.abstract import NotificationBlock, NotificationError
from prefect.blocks.core import Block
from prefect.blocks.notifications import CustomWebhookNotificationBlock, MicrosoftTeamsWebhook, SlackWebhook
from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import SecretStr

from greenroom.blocks import ArenaBlock, EvaluationBlock, HubBlock, StoreBlock, TargetBlock
from greenroom.blocks.sections import SettingsBlock
from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.schema import parse
from greenroom.settings import Settings
from greenroom.settings.platform_file import Notification, PlatformFile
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
# The notification blocks that need no more than a URL.
_WEBHOOKS: dict[str, type[NotificationBlock]] = {
    "slack-webhook": SlackWebhook,
    "ms-teams-webhook": MicrosoftTeamsWebhook,
    "custom-webhook": CustomWebhookNotificationBlock,
}
# What the environment had before a block's token, for a process that outlives that token.
_displaced: dict[str, str] = {}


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
        _displaced.setdefault("HF_TOKEN", os.environ.get("HF_TOKEN", ""))
        os.environ["HF_TOKEN"] = hub.token.get_secret_value()
    else:
        os.environ.update(_displaced)
        _displaced.clear()
    return hub


def own_environment() -> dict[str, str]:
    """Without the block's token, for a child that reads the block itself, and may outlive that token."""
    return os.environ | _displaced


def register_block_types() -> None:
    for block in _BLOCKS.values():
        block.register_type_and_schema(_sync=True)  # type: ignore[call-arg]


def save_blocks(file: PlatformFile) -> tuple[Values, Values]:
    """Save a block for each section, and return their values before and after. The token shows only as changed."""
    saved_token = HubBlock.saved_token()
    token = _secret(file.token_secret) if file.token_secret else saved_token
    blocks, before, after = [], {}, {}
    for section in (name for name in file.sections if name in _BLOCKS):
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


def notification_block(notification: Notification) -> NotificationBlock | None:
    """The block as it must be saved, or None if the saved one will do."""
    slug, variable = notification.block, notification.url_variable
    kind, saved = slug.partition("/")[0], saved_notification_block(slug)
    if variable and kind not in _WEBHOOKS:
        raise BadInputError(
            f"notifications: {slug} takes no url. Only these types do: {', '.join(_WEBHOOKS)}."
        )
    if url := os.environ.get(variable or "", "").strip():
        data = _with_url(kind, slug, dict(saved.data) if saved else {}, url)
        if saved and data == saved.data:
            return None
        with suppress(ValueError, KeyError, httpx.InvalidURL):
            if _is_usable(kind, url):
                return _WEBHOOKS[kind](**data)
        raise BadInputError(
            f"notifications: {variable} does not hold a URL that {slug} can use. Copy it again."
        )
    if saved is None:
        fix = f"Set {variable} to its URL" if variable else "Give it a url"
        fix = fix if kind in _WEBHOOKS else f"Check its type, which may be {', '.join(_WEBHOOKS)}"
        raise BadInputError(
            f"notifications: Prefect has no block {slug}. {fix}, or create it in Prefect's UI."
        )
    if not saved.block_schema or "notify" not in saved.block_schema.capabilities:
        raise BadInputError(
            f"notifications: {slug} cannot notify. Use one of the types {', '.join(_WEBHOOKS)}."
        )
    if variable:
        logger.warning("%s is not set, so %s keeps the URL that it has.", variable, slug)
    return None


def saved_notification_block(slug: str) -> BlockDocument | None:
    kind, _, name = slug.partition("/")
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_block_document_by_name(name, kind)
    return None


def send_test(slug: str) -> None:
    block: Any = Block.load(slug, _sync=True)  # type: ignore[call-arg]
    try:
        with block.raise_on_failure():
            block.notify("Greenroom's notifications will arrive here.", "A test", _sync=True)
    except (NotificationError, httpx.HTTPError) as error:
        # The error's own text may have the URL.
        status = f" (status {error.response.status_code})" if isinstance(error, httpx.HTTPStatusError) else ""
        raise GreenroomError(f"{slug} did not take the test message{status}. Check its URL.") from None


def _with_url(kind: str, slug: str, data: Values, url: str) -> Values:
    if kind != "custom-webhook":
        return data | {"url": url}
    # This block shows its `url` to all, and hides only its `secrets`.
    new = {"name": slug, "json_data": {"subject": "{{subject}}", "text": "{{body}}"}}
    return (data or new) | {"url": "{{url}}", "secrets": data.get("secrets", {}) | {"url": url}}


def _is_usable(kind: str, url: str) -> bool:
    if kind == "slack-webhook":  # Its block takes any text, and then sends nothing.
        return bool(re.match(r"https://hooks\.slack(-gov)?\.com/\w+/\w+/\w+/\w+/?$", url))
    return (parsed := httpx.URL(url)).scheme in ("http", "https") and bool(parsed.host)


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
