"""Giving the ranks of one host a block of shared memory, and pipes to each other.

Neither ever has a name. Rank 0 makes the block as an unlinked file that only this user may open,
and the others reach it and the pipes through /proc. So a kill at any moment leaves nothing.
"""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeVar

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.shm.pipes import Pipes

_DIRECTORY = "/dev/shm"
_T = TypeVar("_T")


class UnavailableError(Exception):
    """Shared memory cannot be used. Every rank raises it, so that all can fall back together."""


class _Handle(NamedTuple):
    """A file descriptor of one process, which another process opens through /proc."""

    path: str
    identity: tuple[str, int, int]

    @classmethod
    def of(cls, descriptor: int) -> "_Handle":
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return cls(path, _identity(path))

    def open(self, flags: int) -> int:
        # In another container or on another machine, that path is some other process's file.
        if _identity(self.path) != self.identity:
            raise FileNotFoundError(f"{self.path} is not the other rank's")
        return os.open(self.path, flags)


def connect(comm: Communicator, size_bytes: int, timeout_s: float) -> tuple[mmap.mmap, Pipes]:
    """Collective. Returns the block of shared memory, and this rank's pipes to the others."""
    if sys.platform != "linux":
        raise UnavailableError("shared memory is supported on Linux only")
    peers = [rank for rank in range(comm.size) if rank != comm.rank]
    with ExitStack() as temporary, ExitStack() as on_failure:
        inbound: dict[int, int] = {}
        outbound: dict[int, int] = {}
        blocks: list[mmap.mmap] = []

        def offer() -> dict[int | None, _Handle]:
            handles: dict[int | None, _Handle] = {}
            for peer in peers:
                inbound[peer], write_end = os.pipe()
                on_failure.callback(os.close, inbound[peer])
                temporary.callback(os.close, write_end)
                handles[peer] = _Handle.of(write_end)
            if comm.rank == 0:
                block = os.open(_DIRECTORY, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
                temporary.callback(os.close, block)
                # Claimed now: touching a page that does not fit would end the process with SIGBUS.
                os.posix_fallocate(block, 0, size_bytes)
                handles[None] = _Handle.of(block)
            return handles

        def attach() -> None:
            for peer in peers:
                outbound[peer] = offers[peer][comm.rank].open(os.O_WRONLY)
                on_failure.callback(os.close, outbound[peer])
            block = offers[0][None].open(os.O_RDWR)
            temporary.callback(os.close, block)
            blocks.append(mmap.mmap(block, size_bytes))

        too_small = f"{_DIRECTORY} cannot hold {size_bytes >> 20} MiB (in Docker, raise --shm-size)"
        offers = _on_all_ranks(comm, offer, too_small)
        _on_all_ranks(comm, attach, "the replicas cannot reach each other's memory")
        on_failure.pop_all()
    return blocks[0], Pipes(comm.rank, inbound, outbound, timeout_s)


def _on_all_ranks(comm: Communicator, action: Callable[[], _T], problem: str) -> list[_T]:
    try:
        outcome: _T | OSError = action()
    except OSError as error:
        outcome = error
    outcomes = comm.gather(outcome)
    for each in outcomes:
        if isinstance(each, OSError):
            raise UnavailableError(f"{problem}: {each}")
    return outcomes


def _identity(path: str) -> tuple[str, int, int]:
    stat = os.stat(path)
    return Path("/proc/sys/kernel/random/boot_id").read_text(), stat.st_dev, stat.st_ino
