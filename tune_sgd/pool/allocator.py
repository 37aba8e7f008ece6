"""Keeping a step's freed memory for the next step. It imports no torch."""

import ctypes
import os
import platform

#: The options of glibc's `mallopt`, in bytes.
_OPTIONS = {
    -1: 128 << 20,  # M_TRIM_THRESHOLD: so much may lie free before any is handed back.
    -2: 16 << 20,  # M_TOP_PAD
    -3: 32 << 20,  # M_MMAP_THRESHOLD, at the most that glibc allows.
}


def keep_freed_memory() -> None:
    """Left alone, glibc hands a step's activations back, and the next step faults them in again."""
    is_tuned = "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, value in _OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
