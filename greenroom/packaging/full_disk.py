"""A disk that fills up, put in words."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from greenroom.errors import GreenroomError


class NoRoomError(GreenroomError):
    """A place filled up while it was being written to."""


@contextmanager
def explaining_full_disk(place: Path | str, kind: type[NoRoomError] = NoRoomError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise kind(
            f"{place} is full ({error.strerror}). Make room there and submit again: finished shards are kept."
        ) from error
