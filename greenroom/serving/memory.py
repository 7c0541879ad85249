"""Keeping freed memory for the next pass, and handing it back to the system."""

import ctypes
import gc
import os
import sys

# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """glibc hands each layer's temporaries back at once, and faulting them in again takes a quarter of the time."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_MMAP_THRESHOLD, 32 * 2**20)
        set_option(_TRIM_THRESHOLD, 256 * 2**20)
        # The arenas of other threads heed no threshold.
        set_option(_ARENA_MAX, 1)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each prompt length. Its default of 1024 pins hundreds of MB, and saves little time."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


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
