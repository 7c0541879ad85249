"""Handing freed memory back to the system."""

import ctypes
import gc
import sys


def release_freed_memory() -> None:
    gc.unfreeze()
    gc.collect()
    # What is left stays for good, so later collections need not look at it.
    gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    # glibc keeps what loading has freed, about a tenth of a small service, until it is told not to.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
