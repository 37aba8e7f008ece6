"""Settings of a whole process, which are made before torch is imported: its heap and its GPUs."""

import ctypes
import os
import platform
from collections.abc import Sequence

#: The options of glibc's `mallopt`, in bytes.
_OPTIONS = {
    -1: 128 << 20,  # M_TRIM_THRESHOLD: so much may lie free before any is handed back.
    -2: 16 << 20,  # M_TOP_PAD
    -3: 32 << 20,  # M_MMAP_THRESHOLD, at the most that glibc allows.
}
#: The options under FSDP, whose gathered blocks would otherwise fragment the heap beyond DDP's.
_SHARDED_OPTIONS = {-1: 2 << 20, -2: 128 << 10, -3: 1 << 20}


def keep_freed_memory(is_sharded: bool = False) -> None:
    """Left alone, glibc hands a step's activations back, and the next step faults them in again."""
    is_tuned = "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, value in (_SHARDED_OPTIONS if is_sharded else _OPTIONS).items():
            ctypes.CDLL(None).mallopt(option, value)


def show_gpus(gpus: Sequence[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # On AMD, Ray sets this one, and it wins over the other.
    if "HIP_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus)
