"""Battles from files: CSV, or JSON with one battle to a line or all in one array."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from greenroom.arena.battle import KEYS, Battle, to_battle
from greenroom.arena.battles import BadBattleError, add_battles
from greenroom.arena.exports import is_formula
from greenroom.conversations.csv_records import header_candidates, rows_below
from greenroom.conversations.json_records import json_records, looks_like_json
from greenroom.conversations.records import RecordError
from greenroom.errors import BadInputError
from greenroom.registry.registry import Registry
from greenroom.textfiles import read_text

MAX_BYTES = 500_000_000


@dataclass(frozen=True)
class Imported:
    counted: int
    repeated: int
    ties: int


def import_battles(registry: Registry, path: Path, *, forced_by: str | None = None) -> Imported:
    rows = read_battles(path)
    lines = [line for line, battle in rows if battle]
    try:
        added = add_battles(
            registry, _identified([battle for _, battle in rows if battle]), forced_by=forced_by
        )
    except BadBattleError as error:
        raise BadInputError(f"{path}, line {lines[error.index]}: {error} Nothing was imported.") from None
    return Imported(added.counted, added.repeated, len(rows) - len(lines))


def read_battles(path: Path) -> list[tuple[int, Battle | None]]:
    """Each with its line. None stands for a tie."""
    text = read_text(path, max_bytes=MAX_BYTES)
    rows, line = [], 1
    try:
        for line, record in json_records(text) if looks_like_json(text) else _csv_records(text):
            rows.append((line, to_battle(record)))
    except RecordError as error:
        raise BadInputError(f"{path}, line {error.line or line}: {error}") from None
    if not rows:
        raise BadInputError(f"{path} has no battles. Is it the right file?")
    return rows


def _csv_records(text: str) -> Iterator[tuple[int, object]]:
    if not text.strip():
        return
    headers = [header for header in header_candidates(text) if "winner" in header[2]]
    if not headers:
        raise RecordError(
            "this is neither JSON nor CSV with a header that we know. A CSV file needs the columns "
            "winner and loser, or model_a, model_b and winner."
        )
    line, separator, columns = max(headers, key=lambda header: len(set(KEYS).intersection(header[2])))
    if twice := [key for key in KEYS if columns.count(key) > 1]:
        raise RecordError(f"the column {twice[0]} is there twice. Keep one.", line)
    for row in rows_below(text, line, separator, columns):
        if (battle_id := row.get("battle_id", "")).startswith("'") and is_formula(battle_id[1:]):
            row["battle_id"] = battle_id[1:]
        yield row.line, row


def _identified(battles: list[Battle]) -> list[Battle]:
    """One without an id gets it from the file's outcomes and its place, so a file counts only once."""
    digest = hashlib.sha256()
    for battle in battles:
        digest.update(f"{battle.winner} {battle.loser} {battle.battle_id} {battle.texts!a}\n".encode())
    file = digest.hexdigest()[:16]
    return [
        battle if battle.battle_id else replace(battle, battle_id=f"file-{file}-{index}")
        for index, battle in enumerate(battles)
    ]
