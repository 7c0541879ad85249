"""Votes from and to files: CSV, or JSON with one battle to a line or all in one array."""

import csv
import io
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from greenroom.arena.battles import KEYS, BadBattleError, Battle, add_battles, check_battles, to_battle
from greenroom.arena.repeats import Repeats
from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.conversations.csv_records import header_candidates, rows_below
from greenroom.formats.conversations.json_records import looks_like_json, streamed_json_records
from greenroom.formats.conversations.records import RecordError
from greenroom.formats.text import read_pieces
from greenroom.storage.registry.registry import Registry

MAX_BYTES = 500_000_000

# Roughly what a batch may take in memory, and what a row without texts takes.
_BATCH_BYTES, _ROW_BYTES = 2_000_000, 200

# A line, and its battle. None stands for a tie.
_Row = tuple[int, Battle | None]


@dataclass(frozen=True)
class Imported:
    counted: int
    repeated: int
    ties: int


def import_battles(registry: Registry, path: Path, *, forced_by: str | None = None) -> Imported:
    """The whole file is checked before any of it counts. Meanwhile it waits on disk, as a pipe is read only once."""
    repeats, rows, batches, total, counted = Repeats(registry, path), 0, 0, 0, 0
    with tempfile.TemporaryFile() as checked:
        for batch in _batches(read_battles(path)):
            battles = _checked(registry, path, batch, is_forced=bool(forced_by))
            for battle in battles:
                repeats.see(battle)
            _spool(checked, [(b.winner, b.loser, b.battle_id, b.texts) for b in battles], path)
            rows, batches = rows + len(batch), batches + 1
        checked.seek(0)
        earlier = repeats.counted_before()
        for _ in range(batches):
            outcomes = pickle.load(checked)
            new = [
                Battle(winner, loser, battle_id or repeats.id_of(index), texts)
                for index, (winner, loser, battle_id, texts) in enumerate(outcomes, total)
                if battle_id or not earlier[index]
            ]
            counted += add_battles(registry, new, forced_by=forced_by).counted
            total += len(outcomes)
    repeats.note_imported()
    return Imported(counted, total - counted, rows - total)


def read_battles(path: Path) -> Iterator[_Row]:
    pieces = read_pieces(path, max_bytes=MAX_BYTES)
    return _rows(path, next(pieces), pieces)


def _rows(path: Path, opening: str, rest: Iterator[str]) -> Iterator[_Row]:
    pieces, line, is_empty = chain([opening], rest), 1, True
    try:
        for line, record in (
            streamed_json_records(pieces) if looks_like_json(opening) else _csv_records(opening, pieces)
        ):
            is_empty = False
            yield line, to_battle(record)
    except RecordError as error:
        raise BadInputError(f"{path}, line {error.line or line}: {error}") from None
    if is_empty:
        raise BadInputError(f"{path} has no battles. Is it the right file?")


def _batches(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += _ROW_BYTES + (len(str(row[1].texts)) if row[1] and row[1].texts else 0)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _checked(registry: Registry, path: Path, batch: list[_Row], *, is_forced: bool) -> list[Battle]:
    lines, battles = [line for line, battle in batch if battle], [battle for _, battle in batch if battle]
    try:
        check_battles(registry, battles, is_forced=is_forced)
    except BadBattleError as error:
        raise BadInputError(f"{path}, line {lines[error.index]}: {error} Nothing was imported.") from None
    return battles


def _spool(file: IO[bytes], outcomes: object, path: Path) -> None:
    try:
        pickle.dump(outcomes, file)
        file.flush()
    except OSError as error:
        raise GreenroomError(
            f"Cannot keep the battles of {path} in {tempfile.gettempdir()}: {error.strerror}. "
            "Point TMPDIR at a folder with room. Nothing was imported."
        ) from None


def _csv_records(opening: str, pieces: Iterator[str]) -> Iterator[tuple[int, object]]:
    if not opening.strip():
        return
    headers = [header for header in header_candidates(opening) if "winner" in header[2]]
    if not headers:
        raise RecordError(
            "this is neither JSON nor CSV with a header that we know. A CSV file needs the columns "
            "winner and loser, or model_a, model_b and winner."
        )
    line, separator, columns = max(headers, key=lambda header: len(set(KEYS).intersection(header[2])))
    if twice := [key for key in KEYS if columns.count(key) > 1]:
        raise RecordError(f"the column {twice[0]} is there twice. Keep one.", line)
    for row in rows_below(pieces, line, separator, columns):
        if (battle_id := row.get("battle_id", "")).startswith("'") and is_formula(battle_id[1:]):
            row["battle_id"] = battle_id[1:]
        yield row.line, row


def jsonl_lines(rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    return (json.dumps(row) + "\n" for row in rows)


def csv_lines(columns: tuple[str, ...], rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    for row in _with_header(columns, rows):
        line = io.StringIO()
        csv.writer(line).writerow(f"'{cell}" if is_formula(cell) else cell for cell in row)
        yield line.getvalue()


def _with_header(
    columns: tuple[str, ...], rows: Iterable[Mapping[str, object]]
) -> Iterator[Iterable[object]]:
    yield columns
    yield from (map(row.get, columns) for row in rows)


def is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
