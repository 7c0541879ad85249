"""Moving a file into the bucket, out of it, and within it. Memory holds only the parts in flight."""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path

from greenroom.digests import digest_file
from greenroom.errors import GreenroomError
from greenroom.store.s3.bucket import SHA256, Bucket
from greenroom.store.s3.client import content_md5
from greenroom.store.s3.multipart import Upload, upload_in_parts
from greenroom.store.s3.parts import Part, move_parts, split

PART_BYTES = 16 << 20
# A copy's parts never leave the server, so they cost no memory.
COPY_PART_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 20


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
