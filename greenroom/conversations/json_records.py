"""The records of a JSON file, with their lines: one to a line, pretty-printed, or in one array."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from greenroom.conversations.records import RecordError, is_message

MAX_NESTING = 200

_TOO_DEEP = f"this JSON is nested deeper than the limit of {MAX_NESTING} levels."
# Between records: comments, Markdown's fences, commas, and the byte-order marks of files joined with `cat`.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*)*+")


def _object_of(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RecordError(f"the key {key!r:.60} is given twice. Keep one.")
    return found


# Numbers stay as they were typed, since a message may be just "42".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False, object_pairs_hook=_object_of)


def looks_like_json(text: str) -> bool:
    return text.startswith(("{", "["), _skip_gap(text, 0))


def json_records(text: str) -> Iterator[tuple[int, object]]:
    line, counted = 1, 0
    for start, record in _located_records(text):
        line += text.count("\n", counted, start)
        counted = start
        yield line, record


def parse_json(text: str, position: int = 0) -> tuple[object, int]:
    """The value that starts at `position`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, position)
        if text.count("[", position, end) + text.count("{", position, end) > MAX_NESTING:
            _check_nesting(value)
        return value, end
    except json.JSONDecodeError as error:
        line = text.count("\n", 0, position) + 1
        # A line that was cut short is noticed only on a later one.
        place = (
            f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
        )
        raise RecordError(
            f"this is not valid JSON: {error.msg.removesuffix(' at')} at {place}.", line
        ) from None
    except (RecordError, RecursionError) as error:
        problem = str(error) if isinstance(error, RecordError) else _TOO_DEEP
        raise RecordError(problem, text.count("\n", 0, position) + 1) from None


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        if not (level := [item for items in inside for item in items if isinstance(item, dict | list)]):
            return
    raise RecordError(_TOO_DEEP)


def _located_records(text: str) -> Iterator[tuple[int, object]]:
    position, in_array = _skip_gap(text, 0), False
    while position < len(text):
        if in_array and text[position] == "]":
            in_array, end = False, position + 1
        elif not in_array and _opens_array_of_records(text, position):
            in_array, end = True, position + 1
        else:
            record, end = parse_json(text, position)
            yield position, record
        position = _skip_gap(text, end)
    if in_array:
        raise RecordError("the array is never closed. Was the file cut off?", text.rstrip().count("\n") + 1)


def _opens_array_of_records(text: str, position: int) -> bool:
    """An array of messages, on the other hand, is a single record."""
    if text[position] != "[":
        return False
    first = _skip_gap(text, position + 1)
    return text.startswith("]", first) or not is_message(parse_json(text, first)[0])


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position
