"""Our folder in a bucket, one request at a time. Keys here leave out the folder."""

import hashlib
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from greenroom.errors import BadInputError
from greenroom.settings.store import StoreSettings
from greenroom.store.base import StoredObject
from greenroom.store.s3.client import content_md5, open_client
from greenroom.store.s3.failures import AbsentError, DeniedError, ExpiredError, explaining_s3_errors, refusal

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

# The name of the metadata in which each object carries its own digest.
SHA256 = "sha256"

# A role that a block assumes lasts 15 minutes at the least, and does not renew itself.
_CLIENT_SECONDS = 600
_DELETES_PER_REQUEST = 1000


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
            with explaining_s3_errors(self.settings, f"{verb} {self.uri(key)}"):
                yield self._fresh_client()
        except (ExpiredError, DeniedError):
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
            for page in s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=self._folder + start
            ):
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
            with self.request("delete", batch[0]) as s3:
                objects: Any = [{"Key": self._folder + key} for key in batch]
                reply = s3.delete_objects(Bucket=self.name, Delete={"Objects": objects, "Quiet": True})
            # The request succeeds even where its keys fail.
            if failed := [error for error in reply.get("Errors", ()) if error.get("Code") != "NoSuchKey"]:
                action = (
                    f"delete {len(failed)} of the objects, such as s3://{self.name}/{failed[0].get('Key')}"
                )
                raise refusal(self.settings, action, failed[0].get("Code", ""))

    def _fresh_client(self) -> "S3Client":
        with self._renewing:
            client = self._client
            if client is None or time.monotonic() > self._client_expires:
                client = self._client = open_client(self.settings)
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
                except ClientError:
                    # Another worker may have been quicker, which each server says in its own way.
                    if not self._exists():
                        raise
        except DeniedError as error:
            raise BadInputError(
                f"There is no bucket {self.name}, and these credentials may not create it. "
                "Create it, or correct store.bucket."
            ) from error
