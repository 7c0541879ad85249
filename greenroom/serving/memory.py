"""Handing freed memory back to the system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, about a tenth of a small service, until it is told not to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
