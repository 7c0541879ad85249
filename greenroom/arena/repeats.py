"""Telling which rows of a file an earlier import has counted, where they have no ids.

Votes repeat by nature, so no single row can tell. A file holds an earlier one if it has all of that
one's battles, in their order: anywhere if they are too many to agree by chance, and else at one of its ends.
"""

import hashlib
import os
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import sqlalchemy as sa

from greenroom.arena.battles import Battle
from greenroom.errors import BadInputError
from greenroom.formats.schema import FrozenModel
from greenroom.storage.registry import tables
from greenroom.storage.registry.platform import write_value
from greenroom.storage.registry.registry import Registry
from greenroom.system.digests import key_of

_NOTE, _ID = "import:", "file-"
_DIGITS = 16
# With this many changes from one row to the next, two files do not agree by chance at their ends,
_TELLING_CHANGES = 20
# and with this many, not at any of millions of places.
_ANCHOR_CHANGES = 48
_LONGEST_ANCHOR = 2000


class _Import(FrozenModel):
    path: str
    battles: int
    digest: str
    is_telling: bool
    # The checksums of its first and of its last battles, by which it is found in another file.
    head: tuple[int, ...]
    tail: tuple[int, ...]


class Repeats:
    """It is shown each battle of one file, and can then be asked about them by their index."""

    def __init__(self, registry: Registry, path: Path) -> None:
        self._registry, self._path = registry, ascii(os.path.normpath(path.absolute()))
        self._checksums, self._digest, self._lacks_ids = array("I"), hashlib.sha256(), False
        self._given = self._digests_in_ids()
        # The number of battles and the digest of each beginning of this file that has given ids before.
        self._beginnings: list[tuple[int, str]] = []

    def see(self, battle: Battle) -> None:
        row = f"{battle.winner} {battle.loser} {battle.battle_id} {battle.texts!a}\n".encode()
        self._checksums.append(zlib.crc32(row))
        self._digest.update(row)
        self._lacks_ids |= battle.battle_id is None
        if self._given and (digest := self._digest.hexdigest()[:_DIGITS]) in self._given:
            self._beginnings.append((len(self._checksums), digest))

    def counted_before(self) -> bytearray:
        """For each battle, whether it is part of an earlier import."""
        notes = sorted(self._notes() if self._lacks_ids else [], key=lambda note: -note.battles)
        noted = {(note.battles, note.digest) for note in notes}
        # What is left was imported without a note: in part, or by a release that kept none.
        self._beginnings = [
            (n, digest) for n, digest in self._beginnings if (n, self._digest_of(0, n)) not in noted
        ]
        counted = bytearray(len(self._checksums))
        for note in notes:
            for start in self._places_of(note.head) if note.head else self._ends_for(note, counted):
                end = start + note.battles
                if counted.find(0, start, end) >= 0 and self._digest_of(start, end) == note.digest:
                    counted[start:end] = b"\1" * note.battles
        self._refuse_parts(notes, counted)
        return counted

    def id_of(self, index: int) -> str:
        """The same in every try at one file, so that an import that was cut off can be finished."""
        earlier = next((digest for size, digest in self._beginnings if index < size), None)
        return f"{_ID}{earlier or self._digest.hexdigest()[:_DIGITS]}-{index}"

    def note_imported(self) -> None:
        if not self._lacks_ids:
            return
        total = len(self._checksums)
        note = _Import(
            path=self._path,
            battles=total,
            digest=self._digest_of(0, total),
            is_telling=sum(a != b for a, b in pairwise(self._checksums)) >= _TELLING_CHANGES,
            head=_anchor(self._checksums[:_LONGEST_ANCHOR]),
            tail=_anchor(self._checksums[: -_LONGEST_ANCHOR - 1 : -1])[::-1],
        )
        with self._registry.database.writing() as connection:
            write_value(connection, _NOTE + key_of(note.path, note.digest), note.model_dump())

    def _ends_for(self, note: _Import, counted: bytearray) -> Iterator[int]:
        """A short file could be at both ends by chance, so the first that matches is the only one."""
        spare = len(counted) - note.battles
        if spare == 0 or (spare > 0 and (note.is_telling or note.path == self._path)):
            yield from (start for start in (0, spare) if not any(counted))

    def _places_of(self, anchor: tuple[int, ...]) -> Iterator[int]:
        wanted, width = re.escape(array("I", anchor).tobytes()), self._checksums.itemsize
        found = re.finditer(wanted, memoryview(self._checksums).cast("B")) if anchor else ()
        return (each.start() // width for each in found if each.start() % width == 0)

    def _refuse_parts(self, notes: list[_Import], counted: bytearray) -> None:
        for note in notes:
            for anchor in (note.head, note.tail):
                if any(0 in counted[start : start + len(anchor)] for start in self._places_of(anchor)):
                    raise BadInputError(
                        f"{self._path} has some of the battles that were imported from {note.path}, but "
                        "not all of them in their order, so its new rows cannot be told from the old. "
                        "Import a file with only the new rows. Nothing was imported."
                    )

    def _digest_of(self, start: int, end: int) -> str:
        return hashlib.sha256(memoryview(self._checksums)[start:end]).hexdigest()

    def _notes(self) -> list[_Import]:
        query = sa.select(tables.platform.c.value).where(tables.platform.c.name.startswith(_NOTE))
        with self._registry.database.reading() as connection:
            return [_Import.model_validate(value) for value in connection.scalars(query)]

    def _digests_in_ids(self) -> set[str]:
        ids = tables.battles.c.battle_id
        query = sa.select(sa.func.substr(ids, len(_ID) + 1, _DIGITS)).where(ids.startswith(_ID)).distinct()
        with self._registry.database.reading() as connection:
            return set(connection.scalars(query))


def _anchor(checksums: Sequence[int]) -> tuple[int, ...]:
    """The shortest beginning that no other file has by chance, or nothing."""
    changes = [index for index, (a, b) in enumerate(pairwise(checksums), 2) if a != b]
    return tuple(checksums[: changes[_ANCHOR_CHANGES - 1]]) if len(changes) >= _ANCHOR_CHANGES else ()
