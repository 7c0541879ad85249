"""Text files as people save them: any byte-order mark, any line ending."""

import codecs
from pathlib import Path

from greenroom.errors import BadInputError

_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, *, max_bytes: int) -> str:
    """The file's text, without a byte-order mark and with `\\n` ending every line."""
    try:
        size = path.stat().st_size  # Of a pipe it is 0, and only reading tells.
        with path.open("rb") as file:
            data = file.read(max_bytes + 1) if size <= max_bytes else b""
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, len(data)) > max_bytes:
        raise BadInputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInputError(
            f"{path}, line {line}: this is not UTF-8 text (it has zero bytes). Save the file as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
