"""The five blocks. Each holds one section of the platform's settings, and any credentials that it needs.

prefect-aws takes seconds to import, so that waits until settings name one of its blocks.
"""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx
from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import ConfigDict, Field, SecretStr

from greenroom.errors import BadInputError, TransientError
from greenroom.formats.schema import UserInput, parse
from greenroom.settings.arena import ArenaSettings
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.settings.hub import HubSettings
from greenroom.settings.store import StoreSettings
from greenroom.settings.target import TargetSettings

if TYPE_CHECKING:
    from prefect_aws import AwsCredentials, MinIOCredentials
    from types_boto3_s3 import S3Client

S = TypeVar("S", bound=UserInput)
B = TypeVar("B", bound=Block)

_BLOCK_NAME = "default"
_TEARDOWN = "teardown_after_hours"
# A block takes its fields from the library's settings, but Prefect needs to write to it and add keys.
_EDITABLE = ConfigDict(frozen=False, extra="allow", defer_build=False)


class SettingsBlock(Block):
    @classmethod
    def saved_or_default(cls) -> Self:
        try:
            return cls.load(_BLOCK_NAME, _sync=True)  # type: ignore[call-arg,return-value]
        except RuntimeError as error:
            raise BadInputError(
                f"The block {cls.get_block_type_slug()}/{_BLOCK_NAME} cannot be used. Correct it in Prefect's UI, "
                f"or save it again with `greenroom configure`. {error.__cause__ or error}"
            ) from error
        except ValueError as error:
            if not isinstance(error.__cause__, ObjectNotFound):
                raise
            return cls()

    @classmethod
    def saved_document(cls) -> BlockDocument | None:
        """Without loading the block, so that one which is not valid can still be read and replaced."""
        with get_client(sync_client=True) as client:
            try:
                return client.read_block_document_by_name(_BLOCK_NAME, cls.get_block_type_slug())
            except ObjectNotFound:
                return None

    @abstractmethod
    def settings(self) -> UserInput: ...

    def save_as_default(self) -> None:
        self.save(_BLOCK_NAME, overwrite=True, _sync=True)  # type: ignore[call-arg]

    def _event_method_called_resources(self) -> None:
        """Or Prefect would store an event for each load, of which an idle `up` makes thousands a day."""

    def _build(self, settings: type[S]) -> S:
        values = {name: getattr(self, name) for name in settings.model_fields}
        return parse(settings, values, f"The block {self.get_block_type_slug()}")


class HubBlock(SettingsBlock, HubSettings):
    """How Greenroom uses the Hugging Face Hub. The block named `default` applies."""

    model_config = _EDITABLE
    _block_type_name = "Greenroom Hub"

    token: SecretStr | None = Field(None, description="For private and gated models. Empty: HF_TOKEN.")

    @classmethod
    def saved_token(cls) -> SecretStr | None:
        token = (saved := cls.saved_document()) and saved.data.get("token")
        return SecretStr(token) if token else None

    def settings(self) -> HubSettings:
        return self._build(HubSettings)


class StoreBlock(SettingsBlock, StoreSettings):
    """Where Greenroom keeps artifacts. The block named `default` applies."""

    model_config = _EDITABLE
    _block_type_name = "Greenroom Store"

    def settings(self) -> StoreSettings:
        """With the place that other blocks give copied in, so that editing them strands no artifact."""
        own = self._build(StoreSettings)
        values = own.model_dump()
        if own.bucket_block:
            from prefect_aws import S3Bucket

            bucket = _named_block(S3Bucket, own.bucket_block, "store.bucket_block")
            values |= {
                "bucket": bucket.bucket_name,
                "prefix": f"{bucket.bucket_folder.strip('/')}/{own.prefix}",
                "credentials": f"s3-bucket/{own.bucket_block}",
                "bucket_block": None,
            }
        if values["credentials"]:
            credentials = _credentials(values["credentials"])
            values["endpoint_url"] = own.endpoint_url or credentials.aws_client_parameters.endpoint_url
            values["region"] = own.region or credentials.region_name
        return parse(StoreSettings, values, "The store, with the blocks that it names")


class TargetBlock(SettingsBlock, TargetSettings):
    """Where Greenroom runs jobs and services. The block named `default` applies."""

    model_config = _EDITABLE
    _block_type_name = "Greenroom Target"

    def settings(self) -> TargetSettings:
        return self._build(TargetSettings)


class EvaluationBlock(SettingsBlock, EvaluationPolicy):
    """Greenroom's budgets, gates and judge. The block named `default` applies."""

    model_config = _EDITABLE
    _block_type_name = "Greenroom Evaluation"

    def settings(self) -> EvaluationPolicy:
        return self._build(EvaluationPolicy)


class ArenaBlock(SettingsBlock, ArenaSettings):
    """How Greenroom rates, promotes and retires submissions. The block named `default` applies."""

    model_config = _EDITABLE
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


def block_client(settings: StoreSettings | TargetSettings) -> Any:
    """The supplier for `system.clients`: a client with the credentials of the block that the settings name."""
    return _s3_client(settings) if isinstance(settings, StoreSettings) else _kubernetes_client(settings)


def _kubernetes_client(settings: TargetSettings) -> AbstractAsyncContextManager[Any]:
    # This import takes seconds, which only those who name such a block should pay.
    from prefect_kubernetes import KubernetesCredentials

    credentials = _named_block(KubernetesCredentials, str(settings.credentials), "target.credentials")

    @asynccontextmanager
    async def session() -> AsyncIterator[Any]:
        async with credentials.get_client("core") as core:
            yield core.api_client

    return session()


def _s3_client(settings: StoreSettings) -> "S3Client":
    from greenroom.storage.artifacts.s3.bucket import client_of

    credentials = _credentials(str(settings.credentials))
    options = credentials.aws_client_parameters.get_params_override()
    return client_of(credentials.get_boto3_session(), settings, **options)


def _credentials(reference: str) -> "AwsCredentials | MinIOCredentials":
    from prefect_aws import AwsCredentials, MinIOCredentials, S3Bucket

    kind, _, name = reference.partition("/")
    if kind == "s3-bucket":
        return _named_block(S3Bucket, name, "store.bucket_block").credentials
    if kind == "minio-credentials":
        return _named_block(MinIOCredentials, name, "store.credentials")
    return _named_block(AwsCredentials, name, "store.credentials")


def _named_block(kind: type[B], name: str, setting: str) -> B:
    """The block that a setting names."""
    try:
        return kind.load(name, _sync=True)  # type: ignore[call-arg,return-value]
    except httpx.HTTPError as error:
        raise TransientError(
            f"Could not read the block that {setting} names from Prefect: {error}"
        ) from error
    except (ValueError, RuntimeError) as error:
        is_absent = isinstance(error.__cause__, ObjectNotFound)
        trouble = "Prefect does not have. Create" if is_absent else "cannot be used. Correct"
        raise BadInputError(
            f"{setting} names the block {kind.get_block_type_slug()}/{name}, which {trouble} it in Prefect's UI."
        ) from None
