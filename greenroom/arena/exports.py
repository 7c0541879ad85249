"""Battles and the leaderboard as the lines of a file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping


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
