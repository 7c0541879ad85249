"""The store's block, and the S3 client that comes from prefect-aws's blocks.

prefect-aws takes seconds to import, so that waits until settings name one of its blocks.
"""

from typing import TYPE_CHECKING

from greenroom import clients
from greenroom.blocks.base import EDITABLE, SettingsBlock, named_block
from greenroom.schema import parse
from greenroom.settings.store import StoreSettings

if TYPE_CHECKING:
    from prefect_aws import AwsCredentials, MinIOCredentials
    from types_boto3_s3 import S3Client


class StoreBlock(SettingsBlock, StoreSettings):
    """Where Greenroom keeps artifacts. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Store"

    def settings(self) -> StoreSettings:
        """With the place that other blocks give copied in, so that editing them strands no artifact."""
        own = self._build(StoreSettings)
        values = own.model_dump()
        if own.bucket_block:
            from prefect_aws import S3Bucket

            bucket = named_block(S3Bucket, own.bucket_block, "store.bucket_block")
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


@clients.supplies(StoreSettings)
def s3_client(settings: StoreSettings) -> "S3Client":
    from greenroom.store.s3.client import client_of

    credentials = _credentials(str(settings.credentials))
    options = credentials.aws_client_parameters.get_params_override()
    return client_of(credentials.get_boto3_session(), settings, **options)


def _credentials(reference: str) -> "AwsCredentials | MinIOCredentials":
    from prefect_aws import AwsCredentials, MinIOCredentials, S3Bucket

    kind, _, name = reference.partition("/")
    if kind == "s3-bucket":
        return named_block(S3Bucket, name, "store.bucket_block").credentials
    if kind == "minio-credentials":
        return named_block(MinIOCredentials, name, "store.credentials")
    return named_block(AwsCredentials, name, "store.credentials")
