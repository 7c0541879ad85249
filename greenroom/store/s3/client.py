"""The boto3 client, set up the same way wherever its credentials come from."""

import base64
import hashlib
from typing import TYPE_CHECKING, Any

import boto3
import botocore.loaders
import botocore.session
from botocore.config import Config

from greenroom import clients
from greenroom.settings.store import StoreSettings

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

# Reading S3's description is most of the cost of a new session.
_LOADER = botocore.loaders.create_loader()


def open_client(settings: StoreSettings) -> "S3Client":
    if settings.credentials:
        client: S3Client = clients.from_block(settings)
        return client
    # boto3's own search: the AWS_* variables, a profile, then workload identity.
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    return client_of(boto3.Session(botocore_session=session), settings)


def client_of(session: boto3.Session, settings: StoreSettings, **options: Any) -> "S3Client":
    """`options` are a credentials block's arguments for the client. The settings say where the bucket is."""
    config = Config(
        # Many compatible servers refuse the checksums that boto3 sends by default. All take Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # Content-MD5 is among the signed headers, so hashing each body again for the signature adds nothing.
        s3={"payload_signing_enabled": False},
        retries={"mode": "standard", "total_max_attempts": 3},
        connect_timeout=5,
        max_pool_connections=settings.transfers + 4,
    )
    if own := options.get("config"):
        config = config.merge(own)
    options |= {"config": config, "endpoint_url": settings.endpoint_url, "region_name": settings.region}
    client: S3Client = session.client("s3", **options)
    client.meta.events.register("before-sign.s3.DeleteObjects", _with_md5_alone)
    return client


def content_md5(data: bytes) -> str:
    """With this header the server refuses a body that was damaged on its way."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _with_md5_alone(request: Any, **_: Any) -> None:
    """A bulk delete needs some checksum, so boto3 sends its new kind even under `when_required`."""
    for name in [name for name in request.headers if "checksum" in name.lower()]:
        del request.headers[name]
    del request.headers["Content-MD5"]  # A retry signs the same request again.
    request.headers["Content-MD5"] = content_md5(request.body)
