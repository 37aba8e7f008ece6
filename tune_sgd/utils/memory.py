"""How much memory is left, and telling that it has run out, by an error or the kernel's kill."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from tune_sgd.errors import OUT_OF_MEMORY

#: Linux counts its kills here, those for a cgroup's limit too.
STATISTICS = Path("/proc/vmstat")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
#: For cgroups v2 and v1, by the name in `_OWN_CGROUPS`: the limit's file, and the entries of
#: `memory.stat` that the kernel cannot reclaim.
_CONTROLLERS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_REFUSED = re.compile(
    r"^[\w.]*MemoryError\b|(CUDA|HIP|MPS|XPU)[\w :]* out of memory|_ALLOC_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc",
    re.MULTILINE,
)


def available() -> int:
    """In bytes. Slurm and containers allow a job less than the machine has free."""
    return min([psutil.virtual_memory().available, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CONTROLLERS:
            continue
        limit, held = _CONTROLLERS[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controller / group
            # A container hides the groups above its own, and a group's limit may be "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - sum(int(used[name]) for name in held)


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
