"""Reads replies that are to be judged: JSON objects with a `reply`, and the `context` that it answers."""

from pathlib import Path

from greenroom.conversations.files import MAX_BYTES, MAX_CONVERSATIONS
from greenroom.conversations.json_records import json_records, looks_like_json
from greenroom.conversations.records import RecordError, as_fields, as_text, first_of, to_conversation
from greenroom.errors import BadInputError
from greenroom.textfiles import read_text

_REPLY_KEYS = ("reply", "response", "model_output")
_FORM = 'Each line should read like {"context": "Hi!", "reply": "Hello."}'


def read_stored_replies(path: Path) -> list[tuple[str, str]]:
    """Pairs of context and reply. Other keys are left out."""
    text = read_text(path, max_bytes=MAX_BYTES)
    if not looks_like_json(text):
        raise BadInputError(f"{path} is {'not JSON' if text.strip() else 'empty'}. {_FORM}.")
    pairs: list[tuple[str, str]] = []
    line = 1
    try:
        for line, record in json_records(text):  # noqa: B007
            if len(pairs) == MAX_CONVERSATIONS:
                raise RecordError(f"the limit is {MAX_CONVERSATIONS:,} replies. Use a part of the file.")
            pairs.append(_pair(as_fields(record, "a stored reply")))
    except RecordError as error:
        raise BadInputError(f"{path}, line {error.line or line}: {error}") from None
    if not pairs:
        raise BadInputError(f"{path} has no replies. {_FORM}.")
    return pairs


def _pair(fields: dict[str, object]) -> tuple[str, str]:
    if (key := first_of(_REPLY_KEYS, fields)) is None:
        raise RecordError(f"there is no key reply, only {', '.join(fields) or 'nothing':.120}. {_FORM}.")
    context = fields.get("context")
    # Of a whole conversation, judges read the user's last message.
    if isinstance(context, list) and all(isinstance(turn, str) for turn in context):
        context = context[-1] if context else ""
    elif isinstance(context, list | dict):
        context = to_conversation(context).last_user_message
    return as_text(context, "context"), as_text(fields[key], key)
