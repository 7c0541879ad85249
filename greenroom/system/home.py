"""Where Greenroom keeps its state on this machine."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from greenroom.errors import BadInputError


def home() -> Path:
    """`GREENROOM_HOME`, by default `~/.greenroom`. Asking for it does not create it."""
    return Path(os.environ.get("GREENROOM_HOME") or "~/.greenroom").expanduser().absolute()


def make_folder(path: Path) -> Path:
    """If it is in the home, which holds tokens and people's chats, other users are shut out of that first."""
    try:
        if path.is_relative_to(root := home()):
            root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
            # A home that is someone else's, or is for all as /tmp is, stays as it is. Our folders in it do not.
            if not _shut(root) and path != root:
                (own := root / path.relative_to(root).parts[0]).mkdir(stat.S_IRWXU, exist_ok=True)
                _shut(own)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(
            f"Cannot create the folder {path}: {error.strerror}. "
            "Point GREENROOM_HOME, or the setting that names it, at a folder that you can write to."
        ) from None
    return path


def _shut(folder: Path) -> bool:
    """Whether it is now closed to all but its owner."""
    found = folder.stat()
    others = stat.S_IRWXG | stat.S_IRWXO
    if found.st_mode & others and found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX:
        with suppress(OSError):  # A read-only volume, or a file system that has no modes.
            folder.chmod(stat.S_IMODE(found.st_mode) & ~others)
            return True
    return not found.st_mode & others
