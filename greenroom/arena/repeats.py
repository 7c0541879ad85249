"""Telling which rows of a file an earlier import has counted, where they have no ids.

Votes repeat by nature, so no single row can tell. A file holds an earlier one if it begins or ends with all
of that one's battles, in their order.
"""

import hashlib
import os
import zlib
from array import array
from itertools import pairwise
from pathlib import Path

import sqlalchemy as sa

from greenroom.arena.battle import Battle
from greenroom.digests import key_of
from greenroom.registry import tables
from greenroom.registry.platform import write_value
from greenroom.registry.registry import Registry
from greenroom.schema import Value

_NOTE, _ID = "import:", "file-"
_DIGITS = 16
# With this many changes from one row to the next, two files do not agree by chance.
_TELLING_CHANGES = 20


class _Import(Value):
    path: str
    battles: int
    # Of its battles from the first to the last, and from the last to the first.
    forward: str
    backward: str
    is_telling: bool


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

    def counted_before(self) -> range:
        """The indexes of the longest earlier file that this one holds."""
        total = len(self._checksums)
        notes = self._notes() if self._lacks_ids else []
        noted = {(note.battles, note.forward) for note in notes}
        # What is left was imported without a note: in part, or by a release that kept none.
        self._beginnings = [
            (n, digest) for n, digest in self._beginnings if (n, self._forward(n)) not in noted
        ]
        for note in sorted(notes, key=lambda note: -note.battles):
            size = note.battles
            if size == total or (size < total and (note.is_telling or note.path == self._path)):
                if note.forward == self._forward(size):
                    return range(size)
                if note.backward == self._backward(size):
                    return range(total - size, total)
        return range(0)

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
            forward=self._forward(total),
            backward=self._backward(total),
            is_telling=sum(a != b for a, b in pairwise(self._checksums)) >= _TELLING_CHANGES,
        )
        with self._registry.database.writing() as connection:
            write_value(connection, _NOTE + key_of(note.path, note.forward), note.model_dump())

    def _forward(self, size: int) -> str:
        return hashlib.sha256(memoryview(self._checksums)[:size]).hexdigest()

    def _backward(self, size: int) -> str:
        return hashlib.sha256(self._checksums[: -size - 1 : -1]).hexdigest()

    def _notes(self) -> list[_Import]:
        query = sa.select(tables.platform.c.value).where(tables.platform.c.name.startswith(_NOTE))
        with self._registry.database.reading() as connection:
            return [_Import.model_validate(value) for value in connection.scalars(query)]

    def _digests_in_ids(self) -> set[str]:
        ids = tables.battles.c.battle_id
        query = sa.select(sa.func.substr(ids, len(_ID) + 1, _DIGITS)).where(ids.startswith(_ID)).distinct()
        with self._registry.database.reading() as connection:
            return set(connection.scalars(query))
