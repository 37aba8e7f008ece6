"""Telling that memory has run out: by an allocator's error, or by the kernel's kill."""

import re
from pathlib import Path

from tune_sgd.errors import OUT_OF_MEMORY

#: Linux counts its kills here, those for a cgroup's limit too.
STATISTICS = Path("/proc/vmstat")
_REFUSED = re.compile(
    r"^[\w.]*MemoryError\b|(CUDA|HIP|MPS|XPU)[\w :]* out of memory|_ALLOC_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc",
    re.MULTILINE,
)


def is_refused_allocation(error: str) -> bool:
    """`error` is an exception as Python prints it."""
    return bool(_REFUSED.search(error))


def may_be_kill(error: str, has_died: bool) -> bool:
    """The kernel may choose the process itself, or one of its loader's."""
    return has_died or "is killed by signal: Killed" in error


def explained(message: str) -> str:
    return f"{OUT_OF_MEMORY} Use a smaller batch or model, or more workers. {message}"


class KernelKills:
    """Tells a kill for memory on this machine from any other SIGKILL, which is worth a retry."""

    def __init__(self) -> None:
        self._before = _count()

    def has_risen(self) -> bool:
        return _count() > self._before


def _count() -> int:
    try:
        found = re.search(rb"^oom_kill (\d+)", STATISTICS.read_bytes(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
