"""Chat-shaped text for calibration and for the damage measure, and its tokens."""

import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from greenroom.checkpoints.config import context_length
from greenroom.checkpoints.templates import TemplateRefusedError, render_chat
from greenroom.errors import BadInputError

logger = logging.getLogger(__name__)

# Messages with a `role` and a `content`, as a chat template takes them.
Chat = Sequence[dict[str, str]]

MAX_CALIBRATION_CHATS = 512
_MAX_CALIBRATION_TOKENS_PER_CHAT = 2048
_MAX_DAMAGE_TOKENS_PER_CHAT = 256
# Some templates print today's date. The weights, and a build that is resumed tomorrow, must not depend on it.
_NOW = datetime(2025, 1, 15, 12, tzinfo=UTC)
_TEXTS = Path(__file__).parent / "texts"


def calibration_chats() -> list[Chat]:
    return _read("calibration.jsonl")


def damage_chats() -> list[Chat]:
    return _read("damage.jsonl")


def calibration_tokens(folder: Path, chats: Sequence[Chat] | None = None) -> list[list[int]]:
    """Of the user's chats, or else of ours."""
    chats = chats or calibration_chats()
    if len(chats) > MAX_CALIBRATION_CHATS:
        logger.info(
            "Calibrating on %d of the %d conversations, evenly spaced", MAX_CALIBRATION_CHATS, len(chats)
        )
        chats = [chats[n * len(chats) // MAX_CALIBRATION_CHATS] for n in range(MAX_CALIBRATION_CHATS)]
    return tokenize(folder, chats, _MAX_CALIBRATION_TOKENS_PER_CHAT)


def damage_tokens(folder: Path) -> list[list[int]]:
    return tokenize(folder, damage_chats(), _MAX_DAMAGE_TOKENS_PER_CHAT)


def tokenize(folder: Path, chats: Sequence[Chat], max_tokens: int) -> list[list[int]]:
    """Each chat as the model in `folder` would meet it, cut to `max_tokens` and to the model's context."""
    import transformers  # Takes seconds, which the 8-bit profiles need not spend.

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    context = context_length(json.loads((folder / "config.json").read_bytes())) or max_tokens
    return [_tokens(tokenizer, chat)[: min(max_tokens, context)] for chat in chats]


def _tokens(tokenizer: Any, chat: Chat) -> list[int]:
    for messages in (chat, _without_system_turn(chat)) if tokenizer.chat_template else ():
        try:
            text = render_chat(tokenizer, messages, now=_NOW)
        except TemplateRefusedError:
            continue
        except BadInputError:  # It is over a limit, so the service will have a formatter instead.
            tokenizer.chat_template = None
            break
        if tokens := tokenizer.encode(text, add_special_tokens=False, verbose=False):
            return list(tokens)
    plain = "\n".join(f"{message['role'].title()}: {message['content']}" for message in chat)
    return list(tokenizer.encode(plain, verbose=False))


def _without_system_turn(chat: Chat) -> Chat:
    if len(chat) < 2 or chat[0]["role"] != "system":
        return chat
    if chat[1]["role"] != "user":
        return [{"role": "user", "content": chat[0]["content"]}, *chat[1:]]
    return [{"role": "user", "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]


def _read(name: str) -> list[Chat]:
    return [json.loads(line)["messages"] for line in (_TEXTS / name).read_bytes().splitlines()]
