"""Who has done something, for a record's history."""

import getpass
import os

# Greenroom itself. What it has done it may undo, and what a person has done it may not.
AUTOMATIC = "greenroom"


def current_user() -> str:
    try:
        return as_person(getpass.getuser())
    except (KeyError, OSError):  # Containers often run under an id that has no name.
        return f"user {os.getuid()}"


def as_person(name: str) -> str:
    """The image's user is called greenroom too."""
    return f"the user {name}" if name == AUTOMATIC else name
