"""Reads conversations from a file: our JSONL, OpenAI messages, ShareGPT or CSV."""

from pathlib import Path

from greenroom.conversations.conversation import Conversation
from greenroom.conversations.csv_records import csv_records
from greenroom.conversations.json_records import json_records, looks_like_json
from greenroom.conversations.records import RecordError, to_conversation
from greenroom.errors import BadInputError
from greenroom.textfiles import read_text

MAX_BYTES = 100_000_000
MAX_CONVERSATIONS = 200_000


def read_conversations(path: Path) -> list[Conversation]:
    """The form is told from the content, and each conversation is kept whole, whoever speaks last."""
    text = read_text(path, max_bytes=MAX_BYTES)
    is_json = looks_like_json(text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    conversations: list[Conversation] = []
    line = 1
    try:
        for line, record in json_records(text) if is_json else csv_records(text):  # noqa: B007
            if len(conversations) == MAX_CONVERSATIONS:
                raise RecordError(
                    f"the limit is {MAX_CONVERSATIONS:,} conversations. Use a part of the file."
                )
            conversations.append(to_conversation(record))
    except RecordError as error:
        raise BadInputError(f"{path}, line {error.line or line}: {error}") from None
    if not conversations:
        raise BadInputError(f"{path} has no conversations. Is it the right file?")
    return conversations
