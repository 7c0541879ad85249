"""Cutting texts to what a small model reads well."""

import textwrap

_CHARACTERS = 400


def passages(reply: str) -> list[str]:
    """A long reply is read in parts, so that its end counts as much as its start."""
    return textwrap.wrap(reply, _CHARACTERS) or [""]


def ending(context: str) -> str:
    """A reply answers the end of a long message."""
    return context.strip()[-_CHARACTERS:]
