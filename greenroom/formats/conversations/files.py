"""Files of conversations (our JSONL, OpenAI messages, ShareGPT or CSV), and of replies that are to be judged."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.conversations.csv_records import csv_records
from greenroom.formats.conversations.json_records import json_records, looks_like_json
from greenroom.formats.conversations.records import RecordError, as_fields, as_text, first_of, to_conversation
from greenroom.formats.text import read_text

T = TypeVar("T")

MAX_BYTES = 100_000_000
MAX_CONVERSATIONS = 200_000
_REPLY_KEYS = ("reply", "response", "model_output")
_FORM = 'Each line should read like {"context": "Hi!", "reply": "Hello."}'


def read_conversations(path: Path) -> list[Conversation]:
    """The form is told from the content, and each conversation is kept whole, whoever speaks last."""
    text = read_text(path, max_bytes=MAX_BYTES)
    is_json = looks_like_json(text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    records = json_records([text]) if is_json else csv_records(text)
    conversations = _converted(path, records, to_conversation, "conversations")
    if not conversations:
        raise BadInputError(f"{path} has no conversations. Is it the right file?")
    return conversations


def read_stored_replies(path: Path) -> list[tuple[str, str]]:
    """Pairs of context and reply. Other keys are left out."""
    text = read_text(path, max_bytes=MAX_BYTES)
    if not looks_like_json(text):
        raise BadInputError(f"{path} is {'not JSON' if text.strip() else 'empty'}. {_FORM}.")
    pairs = _converted(path, json_records([text]), _pair, "replies")
    if not pairs:
        raise BadInputError(f"{path} has no replies. {_FORM}.")
    return pairs


def _converted(
    path: Path, records: Iterator[tuple[int, object]], convert: Callable[[object], T], what: str
) -> list[T]:
    found: list[T] = []
    line = 1
    try:
        for line, record in records:  # noqa: B007
            if len(found) == MAX_CONVERSATIONS:
                raise RecordError(f"the limit is {MAX_CONVERSATIONS:,} {what}. Use a part of the file.")
            found.append(convert(record))
    except RecordError as error:
        raise BadInputError(f"{path}, line {error.line or line}: {error}") from None
    return found


def _pair(record: object) -> tuple[str, str]:
    fields = as_fields(record, "a stored reply")
    if (key := first_of(_REPLY_KEYS, fields)) is None:
        raise RecordError(f"there is no key reply, only {', '.join(fields) or 'nothing':.120}. {_FORM}.")
    context = fields.get("context")
    # Of a whole conversation, judges read the user's last message.
    if isinstance(context, list) and all(isinstance(turn, str) for turn in context):
        context = context[-1] if context else ""
    elif isinstance(context, list | dict):
        context = to_conversation(context).last_user_message
    return as_text(context, "context"), as_text(fields[key], key)
