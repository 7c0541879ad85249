"""The store on S3. An artifact in it is a folder of objects, which KServe reads as it is."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from greenroom.settings.store import StoreSettings
from greenroom.storage.artifacts.s3 import transfers
from greenroom.storage.artifacts.s3.bucket import Bucket
from greenroom.storage.artifacts.s3.lease import Lease
from greenroom.storage.artifacts.store import KEEP_UNFINISHED, StoredObject, checked_key


class S3Store:
    def __init__(self, settings: StoreSettings) -> None:
        self._bucket = Bucket(settings)
        self._leases: set[Lease] = set()

    def uri(self, prefix: str) -> str:
        return self._bucket.uri(checked_key(prefix))

    def upload(self, path: Path, key: str) -> str:
        return transfers.upload(self._bucket, path, self._to_change(key))

    def download(self, key: str, path: Path) -> None:
        transfers.download(self._bucket, checked_key(key), path)

    def write(self, key: str, data: bytes) -> None:
        self._bucket.put(self._to_change(key), data)

    def read(self, key: str) -> bytes | None:
        return self._bucket.get(checked_key(key))

    def digest(self, key: str) -> str:
        return transfers.digest(self._bucket, checked_key(key))

    def link(self, existing: str, key: str) -> None:
        transfers.copy(self._bucket, checked_key(existing), self._to_change(key))

    def list(self, prefix: str) -> dict[str, StoredObject]:
        start = f"{checked_key(prefix)}/"
        found = self._bucket.starting_with(start)
        # Consoles, and some servers, keep an empty object for each folder.
        return {key.removeprefix(start): stored for key, stored in found.items() if not key.endswith("/")}

    def delete(self, prefix: str) -> None:
        found = self._bucket.starting_with(self._to_change(prefix))
        itself = (prefix, prefix + transfers.NOTE)
        keys = [key for key in found if key in itself or key.startswith(f"{prefix}/")]
        for upload in transfers.noted_uploads(self._bucket, keys):
            transfers.abort(self._bucket, upload)
        self._bucket.delete_all(keys)

    def tidy(self) -> builtins.list[str]:
        oldest_kept, done = datetime.now(UTC) - KEEP_UNFINISHED, []
        for upload in transfers.listed_uploads(self._bucket):
            note = upload.key + transfers.NOTE
            noted = self._bucket.starting_with(note).get(note)
            # With neither date, it was cut off before its first part, or its note has been deleted.
            began = upload.began or (noted and noted.modified)
            if not began or began < oldest_kept:
                transfers.abort(self._bucket, upload)
                done.append(f"upload of {upload.key}")
        tickets = self._bucket.starting_with("locks/")
        self._bucket.delete_all([key for key, ticket in tickets.items() if ticket.modified < oldest_kept])
        return done

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        lease = Lease(self._bucket, name)
        try:
            if is_taken := lease.acquire(wait=wait):
                self._leases.add(lease)
            yield is_taken
        finally:
            self._leases.discard(lease)
            lease.release()

    def _to_change(self, key: str) -> str:
        """One whose lock has lapsed changes nothing more."""
        for lease in tuple(self._leases):
            lease.check()
        return checked_key(key)
