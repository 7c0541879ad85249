"""Turns one record of a file, in any of the shapes that we read, into a conversation."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from greenroom.formats.conversations.conversation import Conversation, Message

# In each: our name, then OpenAI's, ShareGPT's and other common ones.
HISTORY_KEYS = ("chat_history", "messages", "conversations", "conversation")
SENDER_KEYS = ("sender", "role", "from", "speaker")
TEXT_KEYS = ("message", "content", "value", "text")
SETTING_KEYS = ("memory", "system", "prompt", "bot_name", "user_name")

_USER_ROLES = {"user", "human"}
_BOT_ROLES = {"bot", "assistant", "gpt", "chatgpt", "chat_gpt", "model", "ai", "bing", "bard"}
_SYSTEM_ROLES = {"system", "developer"}
_TOOL_ROLES = {"tool", "function", "function_call", "observation"}


class RecordError(Exception):
    """What is wrong with a record. `line` is given by whoever knows better than the record's first."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Row(dict[str, str]):
    """A table's row, which knows its own line."""

    line: int


@functools.lru_cache(maxsize=1024)
def fold(key: str) -> str:
    """`Bot Name`, `bot-name` and `botName` are all `bot_name`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", key))
    return "_".join(re.findall(r"[^\W_]+", spaced)).lower()


def first_of(keys: Iterable[str], present: Iterable[str]) -> str | None:
    present = set(present)
    return next((key for key in keys if key in present), None)


def is_message(item: object) -> bool:
    keys = set(map(fold, item)) if isinstance(item, dict) else set()
    return not keys.isdisjoint(SENDER_KEYS) and keys.isdisjoint(HISTORY_KEYS)


def to_conversation(record: object) -> Conversation:
    fields = as_fields({"messages": record} if isinstance(record, list) else record, "a conversation")
    key = first_of(HISTORY_KEYS, fields)
    if key is None:
        raise RecordError(
            "a conversation needs the key chat_history, messages or conversations, "
            f"but this has {', '.join(fields) or 'no keys':.120}."
        )
    if not isinstance(turns := fields[key], list):
        raise RecordError(f"{key} should be a list of messages, not {turns!r:.60}.")
    memory, system, prompt, bot, user = (as_text(fields.get(name), name) for name in SETTING_KEYS)
    bot, user = bot.strip() or "Bot", user.strip() or "User"
    if bot == user:
        raise RecordError(f"bot_name and user_name are both {bot!r}. Give each its own.")

    memories, history = [memory, system], []
    for number, turn in enumerate(turns, 1):
        sender, text = _sender_and_text(turn, f"message {number}")
        if name := _name_of(sender, bot, user):
            if text.strip():
                history.append(Message(sender=name, message=text))
        elif fold(sender) in _SYSTEM_ROLES:
            memories.append(text)
        elif fold(sender) not in _TOOL_ROLES:
            raise RecordError(
                f"message {number} is from {sender!r:.60}, who is neither the bot ({bot!r}) nor the user "
                f"({user!r}). Set bot_name and user_name, or use the roles user, assistant and system.",
                turn.line if isinstance(turn, Row) else None,
            )
    if not history:
        raise RecordError("this conversation has no message from the user or the bot. Add one, or remove it.")
    memory = "\n".join(filter(None, memories))
    return Conversation(
        memory=memory, prompt=prompt, chat_history=tuple(history), bot_name=bot, user_name=user
    )


def _name_of(sender: str, bot: str, user: str) -> str | None:
    if sender in (bot, user):
        return sender
    roles = dict.fromkeys(_BOT_ROLES, bot) | dict.fromkeys(_USER_ROLES, user)
    return {_plain(bot): bot, _plain(user): user}.get(_plain(sender)) or roles.get(fold(sender))


def _plain(name: str) -> str:
    """The same in any letter case, and however an accent is encoded."""
    return unicodedata.normalize("NFKC", name).lower()


def _sender_and_text(turn: object, what: str) -> tuple[str, str]:
    fields = as_fields(turn, what)
    sender_key, text_key = first_of(SENDER_KEYS, fields), first_of((*TEXT_KEYS, "tool_calls"), fields)
    if sender_key is None or text_key is None:
        raise RecordError(f"{what} needs the keys sender and message, role and content, or from and value.")
    content = None if text_key == "tool_calls" else fields[text_key]
    if isinstance(content, list):
        # OpenAI's list of parts, of which images and audio have no text.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(filter(None, (as_text(part, what) for part in parts)))
    return as_text(fields[sender_key], f"the sender of {what}").strip(), as_text(content, what)


def as_fields(item: object, what: str) -> dict[str, object]:
    if not isinstance(item, dict):
        raise RecordError(f"{what} should be a JSON object, not {item!r:.60}.")
    fields: dict[str, object] = {}
    for key, value in item.items():
        if (name := fold(str(key))) and name in fields:
            raise RecordError(f"the key {key!r:.60} is given twice. Keep one.")
        fields[name] = value
    return fields


def as_text(value: object, what: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise RecordError(f"{what} should be text, not {value!r:.60}.")
    # Text that was cut in the middle of an emoji leaves half a surrogate pair, which no tokenizer takes.
    return value.encode(errors="replace").decode()
