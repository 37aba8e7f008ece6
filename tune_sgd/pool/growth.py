"""`Growth`: runs a trial's iterations, and between them borrows idle workers or gives them back."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from tune_sgd.errors import TuneSGDError, warn
from tune_sgd.pool.pace import Pace
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.session import Session
from tune_sgd.pool.spool import Snapshot
from tune_sgd.pool.standby import Standby

logger = logging.getLogger(__name__)

#: Replicas that are ready but have not been worth using go back after so many iterations.
_KEPT_READY = 3


class Growth:
    """Outlives trials, as its session does. Without `max_workers`, it only runs iterations."""

    def __init__(self, session: Session[Any]) -> None:
        self._session = session
        self._standby = Standby(session.pool)
        #: Called on the grown pool. It raises if more workers would change the results.
        self.verify: Callable[[], None] = lambda: None
        self.begin()

    @property
    def _pool(self) -> Pool:
        return self._session.pool

    def begin(self) -> None:
        """Called after the session has begun a trial, which starts on its reserved workers."""
        pool = self._pool
        settings = self._session.spec.settings
        self._reserved = max(1, pool.settings.num_workers)
        virtual = getattr(settings, "virtual_workers", None)
        most = (settings.max_workers or 0) if pool.settings.num_workers else 0
        self._pace = Pace(max(most, self._reserved), virtual)
        self._may_warn = most > self._reserved and not virtual
        self._standby.add(pool.let_go(keep=0))
        self._standby.give_back(keep=self._pace.most - self._reserved)

    def iterate(self, left: float = math.inf) -> dict[str, Any]:
        """Rank 0's next result. The trial has at most `left` iterations to go, with this one."""
        self._pace.left = left
        try:
            before_growing = self._adjust()
            try:
                if before_growing is not None:
                    self.verify()
                return self._iterate()
            except TuneSGDError as error:
                if before_growing is None:
                    raise
                # An error that only more workers bring must not depend on who else was running.
                self.stop_growing(error)
                self._session.start_anew(before_growing)
                self._standby = Standby(self._pool)
                return self._iterate()
        except BaseException:
            self._standby.give_back()
            raise

    def end(self) -> None:
        """Releases all borrowed workers. This discards the model, so call it between trials."""
        if borrowed := self._pool.let_go(keep=0):
            self._session.begin(self._session.spec)
            self._standby.add(borrowed)
        self._standby.give_back()

    def _iterate(self) -> dict[str, Any]:
        session = self._session
        session.start()
        start = time.perf_counter()
        restarts = session.restarts
        result: dict[str, Any] = session.change(lambda runner: runner.iterate(), fatal=True)[0]
        # Without start-up, or schedulers that count time would hold a cold start against it.
        result["time_this_iter_s"] = time.perf_counter() - start
        if session.restarts == restarts:
            self._pace.record(session.pool.size, result["time_this_iter_s"])
        if self._may_warn:
            self._may_warn = False
            self._warn_if_inexact()
        return result

    def _adjust(self) -> Snapshot | None:
        """Resizes the pool. If it has grown, returns a snapshot from before that."""
        pool = self._pool
        pace = self._pace
        standby = self._standby
        size = pace.size_to_keep(pool.size)
        if size < pool.size:
            self._shrink(max(0, size - self._reserved))
        if not (pool.borrowed or standby or self._pays(pace.useful(pace.most), pool.start_s)):
            return None
        target = self._target(settle=False)
        if target < pool.size or self._lacks(target):
            target = self._target(settle=True)
        if target < pool.size:
            self._shrink(max(0, target - (pool.size - pool.borrowed)))
        standby.give_back(keep=max(0, target - pool.size))
        if self._lacks(target):
            standby.borrow(target - pool.size - len(standby))
        return self._grow() if standby and pace.iterations else None

    def _target(self, settle: bool) -> int:
        """The size that the pool should have, by what it may hold now."""
        pool = self._pool
        placement = self._session.spec.settings.placement_strategy
        placement = "STRICT_PACK" if pool.settings.backend == "shm" else placement
        # Long enough for any trial like this one to claim its part.
        patience_s = 3 * (self._pace.iteration_s(pool.size) + pool.start_s + self._session.build_s)
        held = pool.borrowed + len(self._standby)
        own = pool.size - pool.borrowed
        allowed = pool.launcher.may_borrow(held, placement, patience_s, settle)
        # Before its first call, and while it waits for a replacement, a pool has fewer ranks.
        return max(own, self._pace.useful(max(own, 1) + allowed)) if allowed else own

    def _lacks(self, target: int) -> bool:
        pool = self._pool
        return target > pool.size + len(self._standby) and self._pays(target, pool.start_s)

    def _pays(self, size: int, start_s: float) -> bool:
        pool = self._pool
        return pool.is_whole and self._pace.pays(pool.size, size, start_s, self._session.build_s)

    def _grow(self) -> Snapshot | None:
        pool = self._pool
        pace = self._pace
        standby = self._standby
        # The replicas start while the trial trains, unless waiting for them ends it sooner.
        saving_s = pace.iteration_s(pool.size) * pace.gain(pool.size, pool.size + len(standby))
        ready = standby.ready(wait_s=saving_s / 2 if saving_s > 2 * pool.start_s else 0)
        if standby.failure is not None:
            self.stop_growing(standby.failure)
            standby.failure = None
            return None
        size = pace.useful(pool.size + ready)
        if not self._pays(size, start_s=0):
            has_waited = pace.iterations >= _KEPT_READY and pace.is_measured(pool.size)
            if has_waited and ready == len(standby):
                standby.give_back()
            return None
        try:
            return self._session.regroup(lambda: pool.take_in(standby.take(size - pool.size)))
        except TuneSGDError as error:
            if self._session.is_closed:
                raise
            self.stop_growing(error)  # The run's state cannot be saved.
            return None

    def _shrink(self, keep: int) -> None:
        if self._pool.borrowed > keep:
            self._session.regroup(lambda: self._standby.add(self._pool.let_go(keep)))

    def stop_growing(self, cause: object) -> None:
        if self._pace.limit <= self._reserved:
            return
        self._pace.limit = self._reserved
        self._standby.give_back()
        logger.warning(
            "This trial could not grow towards max_workers, and goes on with num_workers=%d. %s",
            self._reserved,
            str(cause).split("\n")[0],
        )

    def _warn_if_inexact(self) -> None:
        cause = self._session.read(lambda runner: runner.depends_on_ranks())[0]
        if cause is None:
            return
        fix = "Set virtual_workers to max_workers or more"
        if not hasattr(self._session.spec.settings, "virtual_workers"):
            fix = "Leave out max_workers, or write creators, which take virtual_workers,"
        warn(
            f"This trial has {cause}, so under max_workers its result depends on how busy the "
            f"cluster is. {fix} to make it repeat."
        )
