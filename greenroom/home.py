"""Where Greenroom keeps its state on this machine."""

import os
from pathlib import Path

from greenroom.errors import BadInputError


def home() -> Path:
    """`GREENROOM_HOME`, by default `~/.greenroom`. Asking for it does not create it."""
    return Path(os.environ.get("GREENROOM_HOME") or "~/.greenroom").expanduser().absolute()


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(
            f"Cannot create the folder {path}: {error.strerror}. "
            "Point GREENROOM_HOME, or the setting that names it, at a folder that you can write to."
        ) from None
    return path
