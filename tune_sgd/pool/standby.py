"""`Standby`: borrowed replicas outside the group, which are starting or wait for another trial."""

import itertools
import time

from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import ReplicaHandle, Reply
from tune_sgd.pool.pool import ROOM_WAIT_S, Pool


class Standby:
    """Starts borrowed replicas, and holds them until they join the pool or are given back."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._launcher = pool.launcher
        self._slots = itertools.count(max(1, pool.settings.num_workers))
        self._ready: list[ReplicaHandle] = []
        #: For each starting replica, the reply that says it has started, and when it was launched.
        self._starting: dict[ReplicaHandle, tuple[Reply, float]] = {}
        #: Why a replica could not start.
        self.failure: str | None = None
        #: After a replica has found no room, none is borrowed for a while, which then doubles.
        self._not_before = 0.0
        self._back_off_s = 3 * ROOM_WAIT_S

    def __len__(self) -> int:
        return len(self._ready) + len(self._starting)

    def borrow(self, count: int) -> None:
        """Launches replicas without waiting. `Launcher.may_borrow` must just have allowed them."""
        for slot in itertools.islice(self._slots, count * (time.monotonic() >= self._not_before)):
            handle = self._launcher.borrow(slot)
            handle.is_borrowed = True
            self._starting[handle] = self._pool.start_outside(handle), time.monotonic()

    def add(self, handles: list[ReplicaHandle]) -> None:
        self._ready += handles

    def take(self, count: int) -> list[ReplicaHandle]:
        taken = self._ready[:count]
        del self._ready[:count]
        return taken

    def ready(self, wait_s: float) -> int:
        """How many can join. 0 while some are still importing, so that the run is rebuilt once."""
        replies = [reply for reply, _ in self._starting.values()]
        done = self._launcher.wait(replies, len(replies), wait_s)
        is_importing = False
        for handle, (reply, launched) in list(self._starting.items()):
            waited_s = time.monotonic() - launched
            if reply in done:
                self._settle(handle, self._launcher.result(reply))
            elif waited_s > self._pool.settings.start_timeout_s:
                self._settle(handle, Failure("timeout", "A replica did not start in time."))
            elif self._launcher.wait([handle.placed], 1, 0):
                is_importing = True
            elif waited_s > 3 * ROOM_WAIT_S:
                self._settle(handle, Failure("lost", "Another trial has taken its place."))
        return 0 if is_importing else len(self._ready)

    def give_back(self, keep: int = 0) -> None:
        for handle in [*self._ready, *self._starting][keep:]:
            self._starting.pop(handle, None)
            if self._launcher.is_running:
                handle.kill()
        self._ready = self._ready[:keep]

    def _settle(self, handle: ReplicaHandle, started: Reply) -> None:
        del self._starting[handle]
        if not isinstance(started, Failure):
            handle.location, handle.gpus = started
            self._ready.append(handle)
            return
        # A replica that found no room may be tried again. One that ran and failed would fail again.
        if not isinstance(self._launcher.answer(handle.placed, 0), Failure):
            self.failure = started.summary
        else:
            # What looks free may be fractions of several GPUs, which no replica can use.
            self._not_before = time.monotonic() + self._back_off_s
            self._back_off_s *= 2
        handle.kill()
