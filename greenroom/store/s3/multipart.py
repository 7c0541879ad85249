"""Multipart uploads: taken up again after an outage or a kill, and aborted once no one will.

While one is open, a note beside its key has its id and the digest of what it is to hold. So a rerun never mixes
two files' parts, and the upload is found even on a server that cannot list uploads by prefix.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from greenroom.errors import GreenroomError, TransientError
from greenroom.schema import Value
from greenroom.store.s3.bucket import SHA256, Bucket
from greenroom.store.s3.failures import AbsentError, DeniedError
from greenroom.store.s3.parts import Part, move_parts

NOTE = ".upload"


class _Note(Value):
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
