"""num_workers=0: one replica in the calling process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from tune_sgd.parcel import Parcel
from tune_sgd.pool.base import Pool
from tune_sgd.replica.failure import Failure
from tune_sgd.replica.process import RankProcess, device_of
from tune_sgd.seeding import isolated_rng
from tune_sgd.settings import PoolSettings
from tune_sgd.sync.group import Group
from tune_sgd.sync.rendezvous import Rendezvous
from tune_sgd.sync.seat import Seat

# A process has one default group, so local pools share it. It lets an operator's own
# collectives run here as they do on a replica.
_rendezvous = Rendezvous()
_users: set[int] = set()


class LocalPool(Pool):
    def __init__(self, worker_class: str, settings: PoolSettings, hook: Parcel | None) -> None:
        self.settings = settings
        self._worker_class = worker_class
        self._hook = hook
        self._process: RankProcess | None = None

    def form(self, grow: bool = True) -> bool:
        if self._process is not None:
            return False
        with _as_replica():
            if self._hook is not None:
                self._hook.open()()
            seat = Seat(gpu_index=0 if self.settings.use_gpu else None)
            device = device_of(seat)
            if not dist.is_initialized():
                interface = os.environ.get("GLOO_SOCKET_IFNAME")
                _rendezvous.join(seat, device)
                os.environ.pop("GLOO_SOCKET_IFNAME", None)
                os.environ.update({"GLOO_SOCKET_IFNAME": interface} if interface else {})
            _users.add(id(self))
            self._process = RankProcess(self._worker_class)
            self._process.adopt(Group(0, 1, device, seat.backend))
        return True

    def call(self, method: str, *args: Any) -> list[Any]:
        with _as_replica():
            return [getattr(self._process, method)(*args)]

    def progress(self) -> tuple[int, int | None] | None:
        return None if self._process is None else self._process.progress()

    def shutdown(self, force: bool = False) -> None:
        if self._process is not None:
            self._process.end_run()
            self._process = None
        _users.discard(id(self))
        if not _users:
            _rendezvous.leave()


@contextmanager
def _as_replica() -> Iterator[None]:
    """Raises what an actor's failure would, and leaves the caller's random generators alone."""
    try:
        with isolated_rng():
            yield
    except Exception as error:
        raise Failure.of(error).as_error(rank=0) from error
