"""Who is at the keyboard, for a record's history."""

import getpass
import os


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # Containers often run under an id that has no name.
        return f"user {os.getuid()}"
