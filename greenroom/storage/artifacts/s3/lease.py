"""A lock among machines that share nothing but the bucket. It lapses when its holder stops renewing it.

A contender writes a ticket, and then lists the lock's tickets. Of any two, the later to write sees the other's, so
one who sees no other live ticket is alone. That needs consistent listings, but no conditional writes, which many
compatible servers lack or ignore. A ticket's age is by the server's clock, so the machines' clocks need not agree.
"""

import logging
import random
import threading
import time
import uuid
from contextlib import suppress

from greenroom.errors import GreenroomError, TransientError
from greenroom.storage.artifacts.s3.bucket import Bucket

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 10
# The holder gives up well before others take over: listings give whole seconds, and its last write takes time.
_TRUSTED_SHARE = 0.75
_LONGEST_PAUSE = 2.0


class Lease:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._start = bucket, f"locks/{name}@"
        self._ticket = self._start + uuid.uuid4().hex
        self._trusted_until = 0.0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self, *, wait: bool) -> bool:
        pause, started, has_told = 0.05, time.monotonic(), False
        while not self._try():
            if not wait:
                return False
            if not has_told and time.monotonic() > started + 1:
                logger.info("Waiting for another run that works on the same weights")
                has_told = True
            # Two who write at once both withdraw, and chance parts them.
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._renewer.start()
        return True

    def check(self) -> None:
        if self._has_lapsed():
            raise TransientError(
                f"The lock {self._bucket.uri(self._start[:-1])} could not be renewed in time, so another run "
                "may have it now. Check the connection to the store, and try again."
            )

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join(LEASE_SECONDS)  # A renewal in flight would bring the ticket back.
        if self._trusted_until:
            with suppress(GreenroomError):  # It lapses by itself.
                self._bucket.delete(self._ticket)

    def _try(self) -> bool:
        self._trusted_until = time.time() + _TRUSTED_SHARE * LEASE_SECONDS
        self._bucket.put(self._ticket, b"")
        tickets = self._bucket.starting_with(self._start)
        if (own := tickets.pop(self._ticket, None)) is None:
            raise TransientError(
                f"{self._bucket.uri(self._ticket)} was written but is not listed. "
                "Greenroom needs an S3 server whose listings are consistent."
            )
        ages = {key: (own.modified - other.modified).total_seconds() for key, other in tickets.items()}
        for key in [key for key, age in ages.items() if age > LEASE_SECONDS]:
            self._bucket.delete(key)
            del ages[key]
        if not ages and not self._has_lapsed():
            return True
        self._bucket.delete(self._ticket)
        self._trusted_until = 0.0
        return False

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE) and not self._has_lapsed():
            asked = time.time()
            with suppress(GreenroomError):
                self._bucket.put(self._ticket, b"")
                if not self._has_lapsed():
                    self._trusted_until = asked + _TRUSTED_SHARE * LEASE_SECONDS

    def _has_lapsed(self) -> bool:
        # The wall clock, since the monotonic one stands still while a laptop sleeps.
        return time.time() > self._trusted_until
