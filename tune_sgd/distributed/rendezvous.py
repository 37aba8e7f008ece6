"""Forming and leaving the torch.distributed group, on the right network interface."""

import functools
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rank_info import LOOPBACK, RankInfo
from tune_sgd.distributed.shm.communicator import SharedMemoryCommunicator
from tune_sgd.distributed.shm.segment import UnavailableError
from tune_sgd.errors import SettingsError

_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass
class Rendezvous:
    """Joins and leaves torch.distributed's default group, any number of times."""

    _store: dist.Store | None = None
    #: The interface that this class chose, to tell it from one that the user set.
    _own_interface: str | None = None
    _users_interface: str | None = None

    def listen(self, address: str, timeout_s: float) -> int:
        """Starts a new store, as rank 0, and returns its port.

        The OS picks the port and it stays bound, so no other pool can take it. The socket is
        bound here because torch would listen on every interface.
        """
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port: int = listener.getsockname()[1]
        options: Any = {"timeout": timedelta(seconds=timeout_s), "wait_for_workers": False}
        options.update(is_master=True, master_listen_fd=listener.detach())
        start = functools.partial(dist.TCPStore, address, port, **options)
        try:
            self._store = start()
        except RuntimeError:
            # In torch 2.7, only the older server takes a bound socket. Windows has no other.
            self._store = start(use_libuv=False)
        return port

    def join(self, info: RankInfo) -> tuple[Communicator, str | None]:
        """Returns the communicator and, if it had to fall back to gloo, the reason."""
        device = select_device(info.gpu_index)
        timeout = timedelta(seconds=info.timeout_s)
        if info.size == 1 and not info.port:
            self._store = dist.HashStore()
        elif info.rank:
            wait = timedelta(seconds=info.start_timeout_s)
            # A client makes no use of libuv, but would raise where torch was built without it.
            self._store = dist.TCPStore(
                info.store_address, info.port, timeout=wait, use_libuv=False
            )
        assert self._store is not None, "rank 0 listens before it joins"
        self._choose_interface(info.address)
        dist.init_process_group(
            # Gloo stays beside NCCL for the user's own collectives on the CPU.
            "cpu:gloo,cuda:nccl" if info.backend == "nccl" else "gloo",
            store=dist.PrefixStore("tune_sgd", self._store),
            rank=info.rank,
            world_size=info.size,
            timeout=timeout,
        )
        if info.backend != "shm" or info.size == 1:
            comm = Communicator(info.rank, info.size, device, info.backend)
            if info.backend == "nccl" and info.size > 1:
                _ignore_devices_of_barriers()
                # Destroying NCCL waits for all ranks. A rank that has failed can close this group
                # alone, which frees the others to join it there.
                comm.control = dist.new_group(backend="gloo", timeout=timeout)
            return comm, None
        gloo = Communicator(info.rank, info.size, device, "gloo")
        try:
            return SharedMemoryCommunicator(gloo, info.timeout_s), None
        except UnavailableError as error:
            if info.may_fall_back:
                return gloo, str(error)
            raise SettingsError(f"backend='shm' is not possible: {error}. Use 'gloo'.") from None

    def leave(self) -> None:
        if self._store is not None and dist.is_initialized():
            dist.destroy_process_group()
        self._store = None

    def _choose_interface(self, address: str) -> None:
        # Left alone, gloo binds to whatever the host's name resolves to.
        if os.environ.get(_INTERFACE) != self._own_interface:
            self._users_interface = os.environ.get(_INTERFACE)
        chosen = _interface_of(address)
        if address != LOOPBACK and self._users_interface not in (None, _interface_of(LOOPBACK)):
            chosen = self._users_interface
        if chosen:
            os.environ[_INTERFACE] = chosen
            self._own_interface = chosen


def select_device(gpu_index: int | None) -> torch.device:
    """Makes that GPU the one that "cuda" means in this thread. None is the CPU."""
    if gpu_index is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError(
            f"use_gpu=True, but torch {torch.__version__} finds no GPU here. Install a CUDA build "
            "of torch on a machine that has one, or set use_gpu=False."
        )
    torch.cuda.set_device(gpu_index)
    return torch.device("cuda", gpu_index)


@functools.cache
def _ignore_devices_of_barriers() -> None:
    """accelerate names the GPU by LOCAL_RANK, which in a grown pool may be another rank's.

    Without a device, the barrier goes through gloo.
    """
    original = dist.barrier

    @functools.wraps(original)
    def barrier(
        group: Any = None, async_op: bool = False, device_ids: Any = None, **more: Any
    ) -> Any:
        is_own_group = group not in (None, dist.group.WORLD)
        return original(group, async_op, device_ids if is_own_group else None, **more)

    dist.barrier = barrier  # type: ignore[assignment]


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None
