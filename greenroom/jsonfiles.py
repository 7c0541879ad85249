"""JSON as a model's files hold it."""

import json
from typing import Any

from greenroom.errors import BadInputError


def json_object(data: bytes, what: str) -> dict[str, Any]:
    """In UTF-8, with or without a byte order mark, or in UTF-16."""
    refuse_lfs_pointer(data, what)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{what} is not valid JSON ({error}). Save it again.") from None
    if not isinstance(document, dict):
        raise BadInputError(f"{what} should hold a JSON object. Save it again.")
    return document


def is_plain_utf8(data: bytes) -> bool:
    """transformers reads no other JSON."""
    return json.detect_encoding(data) == "utf-8"


def refuse_lfs_pointer(opening: bytes, what: str) -> None:
    if opening.startswith(b"version "):
        raise BadInputError(f"{what} is a Git LFS pointer. Run `git lfs pull`, or upload the real file.")
