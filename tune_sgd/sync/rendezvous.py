"""Forming and leaving the torch.distributed group, on the right network interface."""

from __future__ import annotations

import functools
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from tune_sgd.errors import SettingsError
from tune_sgd.sync.group import Group
from tune_sgd.sync.seat import LOOPBACK, Seat
from tune_sgd.sync.segment import UnavailableError
from tune_sgd.sync.shm import SharedMemoryGroup

_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass
class Rendezvous:
    """This process's part in one torch.distributed group after another."""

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
        start = functools.partial(
            dist.TCPStore,
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        try:
            self._store = start()
        except NotImplementedError:
            # In torch 2.7, only the older server takes a bound socket.
            self._store = start(use_libuv=False)
        return port

    def join(self, seat: Seat, device: torch.device) -> tuple[Group, str | None]:
        """Returns the group and, if it had to fall back to gloo, the reason."""
        if seat.size == 1 and not seat.port:
            self._store = dist.HashStore()
        elif seat.rank:
            timeout = timedelta(seconds=seat.start_timeout_s)
            self._store = dist.TCPStore(seat.store_address, seat.port, timeout=timeout)
        assert self._store is not None, "rank 0 listens before it joins"
        self._choose_interface(seat.address)
        dist.init_process_group(
            # Gloo stays beside NCCL for metrics and other small values on the CPU.
            "cpu:gloo,cuda:nccl" if seat.backend == "nccl" else "gloo",
            store=dist.PrefixStore("tune_sgd", self._store),
            rank=seat.rank,
            world_size=seat.size,
            timeout=timedelta(seconds=seat.timeout_s),
        )
        if seat.backend != "shm" or seat.size == 1:
            return Group(seat.rank, seat.size, device, seat.backend), None
        gloo = Group(seat.rank, seat.size, device, "gloo")
        try:
            return SharedMemoryGroup(gloo, seat.timeout_s), None
        except UnavailableError as error:
            if seat.may_fall_back:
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
            os.environ[_INTERFACE] = self._own_interface = chosen


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None
