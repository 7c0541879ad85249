"""What counts as a reply, for the service that picks one and the stages that measure it."""

import re
import unicodedata

_MARKUP = re.compile(r"<think>.*?(?:</think>|$)|<[^<>\s]{1,40}>|\[/?INST\]|\ufffd", re.DOTALL)


def is_text(reply: str) -> bool:
    """Whether there is a letter, a digit or an emoji outside markup. Broken weights often give `!!!!`."""
    return any(char.isalnum() or unicodedata.category(char) == "So" for char in _MARKUP.sub("", reply))
