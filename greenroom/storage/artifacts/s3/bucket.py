"""Our folder in a bucket, one request at a time. Keys here leave out the folder."""

import base64
import hashlib
import re
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import boto3
import botocore.loaders
import botocore.session
from botocore import exceptions as boto
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError, S3ValidationError
from urllib3.exceptions import SSLError as BodySSLError

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.settings.store import StoreSettings
from greenroom.storage.artifacts.store import StoredObject
from greenroom.system import clients
from greenroom.system.waiting import retry_after

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

# The name of the metadata in which each object carries its own digest.
SHA256 = "sha256"

# A role that a block assumes lasts 15 minutes at the least, and does not renew itself.
_CLIENT_SECONDS = 600
_DELETES_PER_REQUEST = 1000
# Reading S3's description is most of the cost of a new session.
_LOADER = botocore.loaders.create_loader()

# A HEAD's reply has no body, so its code is its status.
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket", "NoSuchUpload")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidClientTokenId")
_WRONG_REGION = (
    "301",
    "PermanentRedirect",
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_DAMAGED_ON_THE_WAY = ("BadDigest", "IncompleteBody", "RequestTimeout")
# Someone else's change to what we were working on.
_CHANGED = ("InvalidPart", "OperationAborted", "PreconditionFailed")
_RETRYABLE = (*_DAMAGED_ON_THE_WAY, *_CHANGED, "InternalError", "SlowDown", "KMS.ThrottlingException")
# The last is that of a download whose every attempt broke off.
_DISCONNECTED = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, RetriesExceededError)
# A certificate that does not verify, a server that speaks no TLS, or a missing bundle. Other TLS errors may pass.
_MISCONFIGURED_TLS = re.compile(r"certificate|hostname|wrong.version.number|no such file", re.IGNORECASE)
_SIGNATURE = re.compile(r"(?<=Signature=)\w+")
_LONGEST_QUOTE = 600


class AbsentError(TransientError):
    """No such bucket, object or upload. Where that is no normal answer, it was deleted under our hands."""


class _ExpiredError(TransientError):
    """The credentials have run out. A new client may have fresh ones."""


class DeniedError(GreenroomError):
    """The credentials are wrong, or may not do this."""


class RefusedError(GreenroomError):
    """The server does not do this. Servers that lack a part of S3 each say so in their own way."""


class Bucket:
    def __init__(self, settings: StoreSettings) -> None:
        self.settings, self.name, self._folder = settings, str(settings.bucket), f"{settings.prefix}/"
        self._client: S3Client | None = None
        self._client_expires, self._renewing = 0.0, threading.Lock()
        self._is_there = False

    def uri(self, key: str) -> str:
        return f"s3://{self.name}/{self._folder}{key}"

    def at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.name, "Key": self._folder + key}

    @contextmanager
    def request(self, verb: str, key: str) -> Iterator["S3Client"]:
        try:
            with _explaining_errors(self.settings, f"{verb} {self.uri(key)}", self._quotable):
                yield self._fresh_client()
        except (_ExpiredError, DeniedError):
            self._client = None
            raise

    def create_if_missing(self) -> None:
        if not self._is_there and not self._exists():
            self._create()
        self._is_there = True

    def put(self, key: str, data: bytes) -> str:
        """Returns the data's SHA-256."""
        self.create_if_missing()
        sha256 = hashlib.sha256(data).hexdigest()
        with self.request("write", key) as s3:
            s3.put_object(**self.at(key), Body=data, ContentMD5=content_md5(data), Metadata={SHA256: sha256})
        return sha256

    def get(self, key: str) -> bytes | None:
        with suppress(AbsentError), self.request("read", key) as s3:
            return s3.get_object(**self.at(key))["Body"].read()
        return None

    def starting_with(self, start: str) -> dict[str, StoredObject]:
        """By whole key. `start` is plain text here, so `v1` finds `v10` too."""
        found = {}
        with suppress(AbsentError), self.request("list", start) as s3:
            paginator = s3.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self.name, Prefix=self._folder + start):
                for entry in page.get("Contents", ()):
                    key = entry["Key"].removeprefix(self._folder)
                    found[key] = StoredObject(entry["Size"], entry["LastModified"])
        return found

    def delete(self, key: str) -> None:
        with suppress(AbsentError), self.request("delete", key) as s3:
            s3.delete_object(**self.at(key))

    def delete_all(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _DELETES_PER_REQUEST):
            batch = keys[start : start + _DELETES_PER_REQUEST]
            try:
                self._delete_at_once(batch)
            except RefusedError:  # Such as Google Cloud Storage, which may lack DeleteObjects.
                for key in batch:
                    self.delete(key)

    def _delete_at_once(self, keys: Sequence[str]) -> None:
        with self.request("delete", keys[0]) as s3:
            objects: Any = [{"Key": self._folder + key} for key in keys]
            reply = s3.delete_objects(Bucket=self.name, Delete={"Objects": objects, "Quiet": True})
        # The request succeeds even where its keys fail.
        if failed := [error for error in reply.get("Errors", ()) if error.get("Code") != "NoSuchKey"]:
            action = f"delete {len(failed)} of the objects, such as s3://{self.name}/{failed[0].get('Key')}"
            said = self._quotable(failed[0].get("Message", ""))
            raise _refusal(self.settings, action, failed[0].get("Code", ""), said)

    def _quotable(self, message: str) -> str:
        """A server may repeat the request's headers in its message."""
        secrets: Sequence[str | None] = ()
        with suppress(AttributeError, boto.BotoCoreError, boto.ClientError):  # There may be none to be had.
            secrets = self._client._get_credentials().get_frozen_credentials()[:3]  # type: ignore[union-attr]
        for secret in filter(None, secrets):
            message = message.replace(secret, "(hidden)")
        return textwrap.shorten(_SIGNATURE.sub("(hidden)", message), _LONGEST_QUOTE)

    def _fresh_client(self) -> "S3Client":
        with self._renewing:
            client = self._client
            if client is None or time.monotonic() > self._client_expires:
                client = self._client = _open_client(self.settings)
                self._client_expires = time.monotonic() + _CLIENT_SECONDS
            return client

    def _exists(self) -> bool:
        try:
            # A listing, since a role that is confined to our folder may not ask about the bucket.
            with self.request("list", "") as s3:
                s3.list_objects_v2(Bucket=self.name, Prefix=self._folder, MaxKeys=1)
        except AbsentError:
            return False
        return True

    def _create(self) -> None:
        try:
            with self.request("create the bucket for", "") as s3:
                region: Any = s3.meta.region_name
                # AWS's first region refuses to be named, and every other must be.
                is_first = region in (None, "us-east-1", "aws-global")
                where: Any = {} if is_first else {"CreateBucketConfiguration": {"LocationConstraint": region}}
                try:
                    s3.create_bucket(Bucket=self.name, **where)
                except boto.ClientError:
                    # Another worker may have been quicker, which each server says in its own way.
                    if not self._exists():
                        raise
        except DeniedError as error:
            raise BadInputError(
                f"There is no bucket {self.name}, and these credentials may not create it. "
                f"Create it, or correct store.bucket. {error}"
            ) from error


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


def _open_client(settings: StoreSettings) -> "S3Client":
    if settings.credentials:
        client: S3Client = clients.from_block(settings)
        return client
    # boto3's own search: the AWS_* variables, a profile, then workload identity.
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    return client_of(boto3.Session(botocore_session=session), settings)


def _with_md5_alone(request: Any, **_: Any) -> None:
    """A bulk delete needs some checksum, so boto3 sends its new kind even under `when_required`."""
    for name in [name for name in request.headers if "checksum" in name.lower()]:
        del request.headers[name]
    del request.headers["Content-MD5"]  # A retry signs the same request again.
    request.headers["Content-MD5"] = content_md5(request.body)


@contextmanager
def _explaining_errors(
    settings: StoreSettings, action: str, quotable: Callable[[str], str]
) -> Iterator[None]:
    """`action` follows "Cannot", as in "read s3://bucket/key"."""
    try:
        yield
    except boto.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        said = quotable(error.response.get("Error", {}).get("Message") or "")
        reply = error.response.get("ResponseMetadata", {})
        wait = retry_after(reply.get("HTTPHeaders", {}))
        raise _refusal(settings, action, code, said, reply.get("HTTPStatusCode", 0), wait) from error
    except (boto.NoCredentialsError, boto.PartialCredentialsError) as error:
        raise BadInputError(
            f"Cannot {action}: no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "give this machine or pod a role, or name a block in store.credentials."
        ) from error
    except (boto.SSLError, BodySSLError) as error:
        # botocore wraps such an error, and puts the URL in its text, except while a reply's body is read.
        cause = str(error.kwargs["error"] if isinstance(error, boto.SSLError) else error)
        if not _MISCONFIGURED_TLS.search(cause):
            raise TransientError(
                f"Cannot {action}: the TLS connection to {_server(settings)} broke off ({cause}). "
                "Check the network, and http or https in store.endpoint_url."
            ) from error
        raise GreenroomError(
            f"Cannot {action}: {error}. Check http or https in store.endpoint_url, or set AWS_CA_BUNDLE."
        ) from error
    except _DISCONNECTED as error:
        raise TransientError(
            f"Cannot {action}: the connection to {_server(settings)} failed ({type(error).__name__}). "
            "Check the network and store.endpoint_url."
        ) from error
    except (S3DownloadFailedError, S3ValidationError) as error:
        raise TransientError(f"Cannot {action}: it changed while it was being read. Try again.") from error
    except boto.BotoCoreError as error:
        raise GreenroomError(f"Cannot {action}: {error}. Check {_keys(settings)}.") from error


def _refusal(
    settings: StoreSettings,
    action: str,
    code: str,
    said: str,
    status: int = 0,
    wait: float | None = None,
) -> GreenroomError:
    def told(advice: str) -> str:
        quote = f" It said: {said}" if said else ""
        return f"Cannot {action}: {_server(settings)} answered {code or status}. {advice}{quote}"

    if code in _ABSENT:
        return AbsentError(told("Check store.endpoint_url, and that nothing else deletes there."))
    if code in _EXPIRED:
        return _ExpiredError(told(f"Renew {_keys(settings)}."))
    if code in _WRONG_KEYS:
        return DeniedError(told(f"Check {_keys(settings)}."))
    if code in _WRONG_REGION:
        return BadInputError(told("Set store.region to the bucket's region."))
    if code == "RequestTimeTooSkewed":
        return GreenroomError(told("Set this machine's clock."))
    if code in _RETRYABLE or status in (408, 429, 500, 502, 503, 504):
        return TransientError(told("Try again later."), wait)
    if re.search(r"\bkms\b", f"{code} {said}", re.IGNORECASE):
        rights = "kms:GenerateDataKey and kms:Decrypt"
        return DeniedError(
            told(f"The bucket's KMS key must be enabled, and {_keys(settings)} need {rights} on it.")
        )
    if status == 403 or code == "AccessDenied":
        return DeniedError(
            told(f"Check {_keys(settings)}, and that they may list, read, write and delete there.")
        )
    return RefusedError(told("Check that store.endpoint_url is an S3 server, and that it has room."))


def _server(settings: StoreSettings) -> str:
    return settings.endpoint_url or "AWS"


def _keys(settings: StoreSettings) -> str:
    block = settings.credentials
    return f"the keys in the block {block}" if block else "the AWS_* credentials"
