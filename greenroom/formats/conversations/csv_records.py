"""The records of a CSV file, with their lines. A row is a whole conversation, or one message of one."""

import ast
import contextlib
import csv
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from greenroom.formats.conversations import records
from greenroom.formats.conversations.json_records import parse_json
from greenroom.formats.conversations.records import RecordError, Row, first_of, fold

logger = logging.getLogger(__name__)

_MAX_CELL_CHARACTERS = 1_000_000
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_ID_KEYS = (
    "conversation_id",
    "chat_id",
    "dialogue_id",
    "dialog_id",
    "thread_id",
    "session_id",
    "conversation",
    "id",
)
_KNOWN = {*records.HISTORY_KEYS, *records.SENDER_KEYS, *records.TEXT_KEYS, *records.SETTING_KEYS, *_ID_KEYS}


def csv_records(text: str) -> Iterator[tuple[int, object]]:
    if not text.strip():
        return
    needed = "conversation_id, sender and message, or a chat_history column, or a message column"
    telling = records.HISTORY_KEYS + records.TEXT_KEYS
    header_line, separator, columns = find_header(text, sorted(_KNOWN), telling, needed)
    if unknown := [column for column in columns if column and column not in _KNOWN]:
        logger.warning("These CSV columns mean nothing here and are left out: %.200s", ", ".join(unknown))
    rows = rows_below([text], header_line, separator, columns)
    if first_of(records.SENDER_KEYS, columns) and first_of(records.TEXT_KEYS, columns):
        yield from _from_message_rows(rows, first_of(_ID_KEYS, columns))
    else:
        yield from ((row.line, _from_conversation_row(row)) for row in rows)


def find_header(
    text: str, known: Sequence[str], telling: Sequence[str], needed: str
) -> tuple[int, str, list[str]]:
    """Its line, separator and columns: one of `telling`, and the most of `known`. A title may stand above it."""
    candidates = (
        (number, separator, [fold(cell) for cell in line[:10_000].split(separator)])
        for number, line in enumerate(text[:1_000_000].split("\n")[: _LINES_ABOVE_HEADER + 1], 1)
        for separator in _SEPARATORS
    )
    if not (headers := [header for header in candidates if first_of(telling, header[2])]):
        raise RecordError(
            f"this is neither JSON nor CSV with a header that we know. A CSV file needs the columns {needed}."
        )
    line, separator, columns = max(headers, key=lambda header: len(set(known).intersection(header[2])))
    if twice := [column for column in known if columns.count(column) > 1]:
        raise RecordError(f"the column {twice[0]} is there twice. Keep one.", line)
    return line, separator, columns


def rows_below(pieces: Iterable[str], header_line: int, separator: str, columns: list[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    body = islice(_lines(pieces), header_line, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[len(columns) :]):
                raise RecordError(
                    f"this row has {len(cells)} cells, but the header has {len(columns)}. "
                    f"Put text that contains {separator!r} in double quotes.",
                    line,
                )
            cells += [""] * (len(columns) - len(cells))
            is_header_again = len(columns) > 1 and all(
                fold(cell[:40]) == column for cell, column in zip(cells, columns, strict=False)
            )
            if any(cells) and not is_header_again:
                row = Row(zip(columns, cells, strict=False))
                row.line = line
                yield row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise RecordError(
            f"this is not valid CSV ({error}). Close each double quote, and double those inside text.", line
        ) from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Less what may trail the last row: blank lines, DOS's end mark and Markdown's fence."""
    rest = ""
    for piece in pieces:
        rest += piece
        if whole := rest.rfind("\n", 0, len(_untrailed(rest))) + 1:
            yield from (f"{line}\n" for line in rest[: whole - 1].split("\n"))
            rest = rest[whole:]
    yield _untrailed(f"\n{rest}")[1:]


def _untrailed(text: str) -> str:
    return text.rstrip("\x1a\n ").removesuffix("\n```")


def _from_conversation_row(row: Row) -> dict[str, object]:
    settings = {key: row.get(key) for key in records.SETTING_KEYS}
    if key := first_of(records.HISTORY_KEYS, row):
        return {**settings, key: _list_in_cell(row, key)}
    return {**settings, "messages": [{**row, "sender": row.get("user_name") or "user"}]}


def _list_in_cell(row: Row, key: str) -> object:
    try:
        value, end = parse_json(row[key])
    except RecordError as error:
        # pandas saves a list as Python prints it.
        with (
            contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.literal_eval(row[key])
        raise RecordError(
            f"the cell {key} should hold a JSON list of messages, but {error}", row.line
        ) from None
    if row[key][end:]:
        raise RecordError(f"the cell {key} has text after its JSON list. Remove it.", row.line)
    return value


def _from_message_rows(rows: Iterator[Row], id_key: str | None) -> Iterator[tuple[int, object]]:
    """A row without an id goes on with the conversation above it, as under a merged cell."""
    by_id: dict[str, dict[str, Any]] = {}
    current = ""
    for row in rows:
        if id_key and row[id_key]:
            current = row[id_key]
        record = by_id.setdefault(current, {"messages": []})
        record["messages"].append(row)
        for key in records.SETTING_KEYS:
            record[key] = record.get(key) or row.get(key)
    if id_key == "id" and len(by_id) > 1 and all(len(record["messages"]) == 1 for record in by_id.values()):
        raise RecordError(
            "every row has an id of its own. If each is a conversation, call that column conversation_id; "
            "if not, add a conversation_id column."
        )
    return ((record["messages"][0].line, record) for record in by_id.values())
