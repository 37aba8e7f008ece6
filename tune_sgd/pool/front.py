"""What the fronts that own their replicas share: reserving, timelines and shutting down."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from tune_sgd.pool.actors import make_pool
from tune_sgd.pool.base import Pool
from tune_sgd.pool.placement import Reservation
from tune_sgd.pool.session import Session
from tune_sgd.pool.shipping import SharedParcel
from tune_sgd.settings import PoolSettings, Settings
from tune_sgd.settings.checks import function_of
from tune_sgd.timeline import write_chrome_trace


class Front:
    def __init__(self, worker_class: str, settings: Settings) -> None:
        self._worker_class = worker_class
        self._hook = settings.hook
        self._reservation = Reservation(settings.pool, settings.plan.devices_per_worker)
        self._check_room(settings.pool.num_workers)
        pool = self._new_pool(settings.pool)
        self._session = Session(pool, settings.plan, self._reservation.release)
        self._session.start()

    @contextmanager
    def timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes a Chrome trace of the calls made inside the block, with a row for each rank."""
        self._session.read("start_timeline")
        try:
            yield
        finally:
            if not self._session.is_closed:
                write_chrome_trace(path, self._session.read("stop_timeline"))

    def shutdown(self, force: bool = False) -> None:
        """Ends the replicas and frees their resources. `force` does not let them tidy up first."""
        self._session.close(force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _check_room(self, replicas: int) -> None:
        self._reservation.check(replicas)

    def _new_pool(self, settings: PoolSettings) -> Pool:
        slots = self._reservation.add(settings.num_workers)
        return make_pool(self._worker_class, settings, self._hook, slots)

    def _apply(
        self, method: str, function: Any, parameters: tuple[str, ...], *args: Any
    ) -> list[Any]:
        parcel = SharedParcel.of(function_of(*parameters)("fn", function), "fn")
        results = self._session.change(method, parcel, *args)
        return [pickle.loads(result) for result in results if result is not None]
