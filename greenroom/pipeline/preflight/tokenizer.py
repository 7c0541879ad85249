"""Whether a repo's tokenizer loads, fits the model, and lets a reply end."""

import tempfile
from pathlib import Path
from typing import Any

import transformers

from greenroom.checkpoints.config import is_plain_utf8, json_object, refuse_lfs_pointer
from greenroom.checkpoints.templates import render_chat
from greenroom.errors import BadInputError
from greenroom.formats.schema import Problems
from greenroom.models.hub.source import CONFIG
from greenroom.models.intake.files import GENERATION_CONFIG, TOKENIZER_CONFIG, VOCABULARIES
from greenroom.packaging.scratch import explaining_full_disk

Tokenizer = transformers.PreTrainedTokenizerBase

# Gemma 3's text-only models have the tokenizer of those that read images, but no row for its last token.
_IMAGE_PLACEHOLDER = "<image_soft_token>"
_REPLY = "Goodbye"
_EXCHANGE = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY})


def load_tokenizer(
    companions: dict[str, bytes], config: bytes | None, problems: Problems
) -> Tokenizer | None:
    """`config` is given if it is sound: it may name the tokenizer's class."""
    faulty = [name for name, data in companions.items() if not problems.attempt(_is_sound, name, data)]
    if set(faulty) - {GENERATION_CONFIG} or companions.keys().isdisjoint(VOCABULARIES):
        return None
    return problems.attempt(_load, companions | ({CONFIG: config} if config else {}))


def check_vocabulary(tokenizer: Tokenizer, rows: int, problems: Problems) -> None:
    last = tokenizer.added_tokens_decoder.get(len(tokenizer) - 1)
    if len(tokenizer) - bool(last and last.content == _IMAGE_PLACEHOLDER) > rows:
        problems.add(
            f"The tokenizer has {len(tokenizer):,} tokens, but the embedding only {rows:,} rows. "
            "Call resize_token_embeddings(), or use the tokenizer that the model was trained with."
        )


def end_token_warnings(
    tokenizer: Tokenizer, config: dict[str, Any], companions: dict[str, bytes]
) -> list[str]:
    ends = [tokenizer.eos_token_id, *_end_tokens(config), *_end_tokens(config.get("text_config"))]
    try:
        ends += _end_tokens(json_object(companions.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG))
        closing = render_chat(tokenizer, _EXCHANGE).partition(_REPLY)[2] if tokenizer.chat_template else ""
    except BadInputError:  # The template refuses this exchange, or a formatter stands in for it.
        return []
    advice = f"Replies may run on: add its id to eos_token_id in {GENERATION_CONFIG}."
    if not any(isinstance(token, int) and 0 <= token < len(tokenizer) for token in ends):
        return [f"The model names no end token that its tokenizer has. {advice}"]
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.encode(closing, add_special_tokens=False, verbose=False)
    markers = [token for token in tokens if token in added and added[token].special]
    if markers and not any(token in ends for token in tokens):
        return [
            f"The chat template ends a reply with {added[markers[0]].content}, which is no end token. {advice}"
        ]
    return []


def _end_tokens(settings: object) -> list[Any]:
    named = settings.get("eos_token_id") if isinstance(settings, dict) else None
    return named if isinstance(named, list) else [named]


def _is_sound(name: str, data: bytes) -> bool:
    refuse_lfs_pointer(data, name)
    if name.endswith((".json", ".jinja")) and not is_plain_utf8(data):
        raise BadInputError(
            f"{name} starts with a byte order mark or is UTF-16, which an engine misreads. Save it as plain UTF-8."
        )
    if name == GENERATION_CONFIG and not all(
        token is None or isinstance(token, int) for token in _end_tokens(json_object(data, name))
    ):
        raise BadInputError(f"eos_token_id in {name} should be a token's number, or a list of them.")
    # transformers would open whatever path this names.
    if name == TOKENIZER_CONFIG and "/" in str(json_object(data, name).get("fast_tokenizer_files")):
        raise BadInputError(
            f"fast_tokenizer_files in {name} names a file that is not beside it. Delete the key."
        )
    return True


def _load(files: dict[str, bytes]) -> Tokenizer:
    with (
        explaining_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="greenroom-") as folder,
    ):
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            cause = str(error).replace(f"{folder}/", "").replace(folder, "the repo").partition("\n")[0]
            if "custom code" in cause:
                raise BadInputError(
                    "The tokenizer needs the repo's own code, which Greenroom never runs. Save it as tokenizer.json."
                ) from error
            raise BadInputError(f"The tokenizer does not load: {cause}. Save its files again.") from error
