"""Moving a file into the bucket, out of it, and within it. Memory holds only the parts in flight.

While one is open, a note beside its key has its id and the digest of what it is to hold. So a rerun never mixes
two files' parts, and the upload is found even on a server that cannot list uploads by prefix.
"""

import base64
import hashlib
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from greenroom.errors import GreenroomError, TransientError
from greenroom.formats.schema import FrozenModel
from greenroom.storage.artifacts.s3.bucket import SHA256, AbsentError, Bucket, DeniedError, content_md5
from greenroom.system import progress
from greenroom.system.digests import digest_file

PART_BYTES = 16 << 20
# A copy's parts never leave the server, so they cost no memory.
COPY_PART_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 20


NOTE = ".upload"


T = TypeVar("T")

_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Part:
    number: int
    start: int
    bytes: int

    @property
    def range(self) -> str:
        return f"bytes={self.start}-{self.start + self.bytes - 1}"


@dataclass(frozen=True)
class _Head:
    bytes: int
    etag: str
    sha256: str | None


def upload(bucket: Bucket, path: Path, key: str) -> str:
    if (size := path.stat().st_size) <= PART_BYTES:
        return bucket.put(key, path.read_bytes())
    sha256 = digest_file(path)

    def send(upload: Upload, part: Part, present: str | None) -> str:
        with path.open("rb") as file:
            file.seek(part.start)
            data = file.read(part.bytes)
        md5 = content_md5(data)
        # Under some kinds of encryption an ETag is no MD5. The part is then sent again.
        if present and present.strip('"') == base64.b64decode(md5).hex():
            return present
        with bucket.request("write", key) as s3:
            return s3.upload_part(
                **bucket.at(key), UploadId=upload.id, PartNumber=part.number, Body=data, ContentMD5=md5
            )["ETag"]

    upload_in_parts(bucket, key, sha256, split(size, PART_BYTES), send, "upload")
    return sha256


def copy(bucket: Bucket, existing: str, key: str) -> None:
    """The server copies: no byte passes through this machine."""
    head, source = _head(bucket, existing), bucket.at(existing)
    if head.bytes <= COPY_PART_BYTES:
        with bucket.request("copy to", key) as s3:
            s3.copy_object(**bucket.at(key), CopySource=source)  # type: ignore[arg-type]
        return

    def send(upload: Upload, part: Part, present: str | None) -> str:
        if present:
            return present
        with bucket.request("copy to", key) as s3:
            return s3.upload_part_copy(
                **bucket.at(key),
                UploadId=upload.id,
                PartNumber=part.number,
                CopySource=source,  # type: ignore[arg-type]
                CopySourceRange=part.range,
            )["CopyPartResult"]["ETag"]

    sha256 = head.sha256 or digest(bucket, existing)
    upload_in_parts(bucket, key, sha256, split(head.bytes, COPY_PART_BYTES), send, "copy")


def download(bucket: Bucket, key: str, path: Path) -> None:
    head = _head(bucket, key)

    def receive(part: Part) -> None:
        with bucket.request("read", key) as s3, path.open("r+b") as file:
            body = s3.get_object(**bucket.at(key), Range=part.range, IfMatch=head.etag)["Body"]
            file.seek(part.start)
            file.writelines(body.iter_chunks(_CHUNK_BYTES))

    try:
        path.write_bytes(b"")
        label = f"fetch {key.rpartition('/')[2]}"
        move_parts(split(head.bytes, PART_BYTES), receive, bucket.settings.transfers, label)
    except OSError as error:
        raise GreenroomError(f"Cannot write {path}: {error.strerror}. Make room there.") from error


def digest(bucket: Bucket, key: str) -> str:
    """The digest that an object was stored with. One that another program has replaced has none, and is read."""
    if sha256 := _head(bucket, key).sha256:
        return sha256
    hashed = hashlib.sha256()
    with bucket.request("read", key) as s3:
        for chunk in s3.get_object(**bucket.at(key))["Body"].iter_chunks(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()


def _head(bucket: Bucket, key: str) -> _Head:
    with bucket.request("read", key) as s3:
        reply = s3.head_object(**bucket.at(key))
    metadata = {name.lower(): value for name, value in reply.get("Metadata", {}).items()}
    return _Head(reply["ContentLength"], reply["ETag"], metadata.get(SHA256))


class _Note(FrozenModel):
    upload_id: str
    sha256: str
    parts: int


@dataclass(frozen=True)
class Upload:
    key: str
    id: str
    # Not every server tells.
    began: datetime | None = None


# Sends a part unless the ETag that the server has for it shows that it is there, and returns its ETag.
Sender = Callable[[Upload, Part, str | None], str]


def upload_in_parts(
    bucket: Bucket, key: str, sha256: str, parts: list[Part], send: Sender, verb: str
) -> None:
    upload, present = _resume(bucket, key, sha256, len(parts)) or (
        _begin(bucket, key, sha256, len(parts)),
        {},
    )
    try:
        label = f"{verb} {key.rpartition('/')[2]}"
        etags = move_parts(
            parts, lambda part: send(upload, part, present.get(part.number)), bucket.settings.transfers, label
        )
        listed: Any = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        with bucket.request("write", key) as s3:
            s3.complete_multipart_upload(
                **bucket.at(key), UploadId=upload.id, MultipartUpload={"Parts": listed}
            )
    except Exception as error:
        # Only after an outage is there a next attempt. An upload that has vanished cannot be resumed.
        if isinstance(error, AbsentError) or not isinstance(error, TransientError):
            with suppress(GreenroomError):
                abort(bucket, upload)
                bucket.delete(key + NOTE)
        raise
    bucket.delete(key + NOTE)


def abort(bucket: Bucket, upload: Upload) -> None:
    with suppress(AbsentError), bucket.request("abort the upload of", upload.key) as s3:
        s3.abort_multipart_upload(**bucket.at(upload.key), UploadId=upload.id)


def noted_uploads(bucket: Bucket, keys: Iterable[str]) -> list[Upload]:
    """The uploads whose notes are among the keys."""
    notes = {key.removesuffix(NOTE): _read_note(bucket, key) for key in keys if key.endswith(NOTE)}
    return [Upload(key, note.upload_id) for key, note in notes.items() if note]


def listed_uploads(bucket: Bucket) -> list[Upload]:
    """The open uploads in our folder, as far as the server lists them."""
    folder, found = bucket.at("")["Key"], []
    # A role that is confined to our folder may not list uploads. The notes still find ours.
    with suppress(AbsentError, DeniedError), bucket.request("list the uploads in", "") as s3:
        for page in s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket.name, Prefix=folder):
            found += [
                Upload(entry["Key"].removeprefix(folder), entry["UploadId"], entry.get("Initiated"))
                for entry in page.get("Uploads", ())
                if entry["Key"].startswith(folder)
            ]
    return found


def _begin(bucket: Bucket, key: str, sha256: str, parts: int) -> Upload:
    bucket.create_if_missing()
    with bucket.request("write", key) as s3:
        upload_id = s3.create_multipart_upload(**bucket.at(key), Metadata={SHA256: sha256})["UploadId"]
    bucket.put(key + NOTE, _Note(upload_id=upload_id, sha256=sha256, parts=parts).model_dump_json().encode())
    return Upload(key, upload_id)


def _resume(bucket: Bucket, key: str, sha256: str, parts: int) -> tuple[Upload, dict[int, str]] | None:
    if (note := _read_note(bucket, key + NOTE)) is None:
        return None
    upload = Upload(key, note.upload_id)
    present: dict[int, str] = {}
    if (note.sha256, note.parts) == (sha256, parts):
        with suppress(AbsentError), bucket.request("list the parts of", key) as s3:
            for page in s3.get_paginator("list_parts").paginate(**bucket.at(key), UploadId=upload.id):
                present |= {part["PartNumber"]: part["ETag"] for part in page.get("Parts", ())}
    # SeaweedFS lists no parts for an upload that is gone, where AWS says that it is gone.
    if present:
        return upload, present
    abort(bucket, upload)
    return None


def _read_note(bucket: Bucket, key: str) -> _Note | None:
    with suppress(ValidationError):
        return _Note.model_validate_json(bucket.get(key) or b"")
    return None


def split(total: int, part_bytes: int) -> list[Part]:
    size = max(part_bytes, math.ceil(total / _MOST_PARTS))
    return [Part(n, start, min(size, total - start)) for n, start in enumerate(range(0, total, size), 1)]


def move_parts(parts: list[Part], move: Callable[[Part], T], at_once: int, label: str) -> list[T]:
    """After a failure no further part starts, and those in flight finish."""
    done, total = 0, sum(part.bytes for part in parts)
    pool = ThreadPoolExecutor(at_once)
    try:
        moves = {pool.submit(move, part): part for part in parts}
        for moved in as_completed(moves):
            moved.result()
            done += moves[moved].bytes
            progress.report(label, done, total, "bytes")
    finally:
        pool.shutdown(cancel_futures=True)
    return [moved.result() for moved in moves]
