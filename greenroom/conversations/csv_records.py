"""The records of a CSV file, with their lines. A row is a whole conversation, or one message of one."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from greenroom.conversations.json_records import parse_json
from greenroom.conversations.records import (
    HISTORY_KEYS,
    SENDER_KEYS,
    SETTING_KEYS,
    TEXT_KEYS,
    RecordError,
    first_of,
    fold,
)

MAX_CELL_CHARACTERS = 1_000_000
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_ID_KEYS = ("conversation_id", "chat_id", "conversation", "id")
_KNOWN = {*HISTORY_KEYS, *SENDER_KEYS, *TEXT_KEYS, *SETTING_KEYS, *_ID_KEYS}

_Rows = Iterator[tuple[int, dict[str, str]]]


def csv_records(text: str) -> Iterator[tuple[int, object]]:
    if not text.strip():
        return iter(())
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    header_line, separator, columns = _find_header(text)
    rows = _rows(text, header_line, separator, columns)
    if first_of(SENDER_KEYS, columns) and first_of(TEXT_KEYS, columns):
        return _from_message_rows(rows, first_of(_ID_KEYS, columns))
    return ((line, _from_conversation_row(row, line)) for line, row in rows)


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """The line and the separator that give the most columns that we know. A title may stand above it."""
    candidates = [
        (number, separator, [fold(cell) for cell in line[:10_000].split(separator)])
        for number, line in enumerate(text[:1_000_000].split("\n")[: _LINES_ABOVE_HEADER + 1], 1)
        for separator in _SEPARATORS
    ]
    headers = [header for header in candidates if first_of(HISTORY_KEYS + TEXT_KEYS, header[2])]
    if not headers:
        raise RecordError(
            "this is neither JSON nor CSV with a header that we know. A CSV file needs the columns "
            "conversation_id, sender and message, or a chat_history column, or a message column."
        )
    line, separator, columns = max(headers, key=lambda header: len(_KNOWN.intersection(header[2])))
    if twice := sorted(column for column in _KNOWN if columns.count(column) > 1):
        raise RecordError(f"the column {twice[0]} is there twice. Keep one.", line)
    return line, separator, columns


def _rows(text: str, header_line: int, separator: str, columns: list[str]) -> _Rows:
    body = "".join(text.rstrip("\x1a").split("\n", header_line)[header_line:])
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(columns) :]):
                raise RecordError(
                    f"this row has {len(cells)} cells, but the header has {len(columns)}. "
                    f"Put text that contains {separator!r} in double quotes.",
                    line,
                )
            cells += [""] * (len(columns) - len(cells))
            is_header_again = len(columns) > 1 and all(map(_is_named, cells, columns))
            if any(cells) and not is_header_again:
                yield line, dict(zip(columns, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise RecordError(
            f"this is not valid CSV ({error}). Close each double quote, and double those inside text.", line
        ) from None


def _is_named(cell: str, column: str) -> bool:
    return fold(cell) == column


def _from_conversation_row(row: dict[str, str], line: int) -> dict[str, object]:
    settings = {key: row.get(key) for key in SETTING_KEYS}
    if key := first_of(HISTORY_KEYS, row):
        try:
            history, end = parse_json(row[key])
        except RecordError as error:
            raise RecordError(
                f"the cell {key} should hold a JSON list of messages, but {error}", line
            ) from None
        if row[key][end:]:
            raise RecordError(f"the cell {key} has text after its JSON list. Remove it.", line)
        return {**settings, key: history}
    return {**settings, "messages": [{**row, "sender": row.get("user_name") or "user"}]}


def _from_message_rows(rows: _Rows, id_key: str | None) -> Iterator[tuple[int, object]]:
    """A row without an id goes on with the conversation above it, as under a merged cell."""
    conversations: dict[str, tuple[int, dict[str, Any]]] = {}
    current = ""
    for line, row in rows:
        current = row[id_key] or current if id_key else current
        _, record = conversations.setdefault(current, (line, {"messages": []}))
        record["messages"].append(row)
        for key in SETTING_KEYS:
            record[key] = record.get(key) or row.get(key)
    yield from conversations.values()
