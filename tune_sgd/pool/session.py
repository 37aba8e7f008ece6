"""One run after another on a pool, carried through lost replicas by snapshots."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tune_sgd.errors import CheckpointError, ReplicaLostError, ReplicaStuckError, TuneSGDError
from tune_sgd.files import CHECKPOINT_FILE, SeenFile, replacing
from tune_sgd.pool.base import Pool
from tune_sgd.settings import Plan

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Session:
    """The run is built at the first call, so that a restore which follows costs no second build."""

    def __init__(self, pool: Pool, plan: Plan, on_close: Callable[[], None] = lambda: None) -> None:
        self.pool = pool
        self._on_close = on_close
        self._closed_by: str | None = None
        self.begin(plan)

    def begin(self, plan: Plan) -> None:
        """Drops the run, and starts another on the same replicas."""
        self.plan = plan
        self.restarts = 0
        self._setup_s = 0.0
        self._built = False
        #: With the plan, it rebuilds the run. None stands for a run that has just begun.
        self._snapshot: bytes | None = None
        self._snapshot_is_current = True

    @property
    def is_closed(self) -> bool:
        return self._closed_by is not None

    def take_setup_time(self) -> float:
        """The seconds spent on starting, building and restoring since this was last called."""
        setup_s, self._setup_s = self._setup_s, 0.0
        return setup_s

    def start(self) -> None:
        self._attempt(lambda: None)

    def read(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of the worker that leaves the run as it is."""
        return self._attempt(lambda: self.pool.call("call", method, *args))

    def change(
        self, method: str, *args: Any, retries: int | None = None, fatal: bool = False
    ) -> list[Any]:
        """Calls a method that changes the run. With `fatal`, an error in it ends the session."""
        retries = self.pool.settings.max_retries if retries is None else retries
        return self._attempt(
            lambda: self._changing(lambda: self.pool.call("call", method, *args), retries),
            retries,
            fatal,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        def write(partial: Path) -> None:
            target = SeenFile.at(partial) if self.pool.is_beside_caller(every_rank=False) else None
            saved = self.pool.call("call", "save", target)[0]
            if saved is not None:
                partial.write_bytes(saved)

        try:
            with replacing(path) as partial:
                self._attempt(lambda: write(partial))
        except (OSError, CheckpointError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise CheckpointError(
                f"Cannot write {path}: {cause}. Any earlier file there is unchanged."
            ) from error

    def load(self, source: str | os.PathLike[str] | bytes) -> None:
        def load() -> None:
            saved = source if isinstance(source, bytes) else self._locate(source)
            if self._built:
                self.pool.call("call", "load", saved)
            else:
                self.pool.call("build", self.plan, saved)
                self._built = True

        start, setup_s = time.perf_counter(), self._setup_s
        try:
            retries = self.pool.settings.max_retries
            self._attempt(lambda: self._changing(load, retries), needs_run=False)
        except CheckpointError as error:
            name = "the state" if isinstance(source, bytes) else source
            raise CheckpointError(f"Cannot load {name}: {error}.") from error
        self._setup_s = setup_s + time.perf_counter() - start

    def move(self, to: Callable[[], Pool], back: Callable[[], Pool]) -> None:
        """Goes on with the same run on the pool from `to`, or from `back` if that one fails."""
        self._attempt(self._take_snapshot)
        self._built = False
        try:
            self.pool = to()
            self._prepare(needs_run=True, keep_snapshot=False)
        except TuneSGDError:
            self.pool = back()
            self.start()
            raise
        except BaseException as error:
            self.close(force=True, cause=f"an earlier {type(error).__name__}")
            raise

    def close(self, force: bool = False, cause: str = "shutdown()") -> None:
        if self._closed_by is None:
            self._closed_by = cause
            self._snapshot = None
            try:
                self.pool.shutdown(force)
            finally:
                self._on_close()

    def _attempt(
        self,
        action: Callable[[], _T],
        retries: int | None = None,
        fatal: bool = False,
        needs_run: bool = True,
    ) -> _T:
        if self._closed_by is not None:
            raise TuneSGDError(
                f"These replicas were ended by {self._closed_by}. Create a new trainer, and "
                "restore a checkpoint to go on."
            )
        left = self.pool.settings.max_retries if retries is None else retries
        while True:
            prepared = False
            try:
                self._prepare(needs_run, keep_snapshot=left > 0)
                prepared = True
                return action()
            except ReplicaLostError as error:
                self.pool.expect_loss()
                if left and not self._snapshot_is_current and not prepared:
                    self._snapshot = self.pool.salvage()
                    self._snapshot_is_current = self._snapshot is not None
                if not left or not self._snapshot_is_current:
                    self.close(force=True, cause="the loss of a replica")
                    raise
                logger.warning("Recovering, and replaying the call. %s", str(error).split("\n")[0])
                left -= 1
                self.restarts += 1
                self._built = False
            except BaseException as error:
                survivable = isinstance(error, Exception) and not isinstance(
                    error, ReplicaStuckError
                )
                if fatal or not prepared or not survivable:
                    self.close(force=True, cause=f"an earlier {type(error).__name__}")
                raise

    def _prepare(self, needs_run: bool, keep_snapshot: bool) -> None:
        start = time.perf_counter()
        may_grow = self.pool.can_grow()
        if self._built and (keep_snapshot or may_grow) and not self._snapshot_is_current:
            self.pool.form(grow=False)
            self._take_snapshot()
        changed = self.pool.form(grow=may_grow or not self._built)
        if changed or not self._built:
            self._built = False
            if needs_run or self._snapshot is not None:
                self.pool.call("build", self.plan, self._snapshot)
                self._built = True
            self._setup_s += time.perf_counter() - start

    def _changing(self, action: Callable[[], _T], retries: int) -> _T:
        if not retries:
            self._snapshot, self._snapshot_is_current = None, False
            return action()
        try:
            result = action()
        except ReplicaLostError:
            raise
        except Exception:
            self._snapshot_is_current = False
            raise
        # Part of the call: a replica lost from here on must not take the call's work with it.
        self._snapshot = self.pool.call("call", "save", None)[0]
        return result

    def _take_snapshot(self) -> None:
        if not self._snapshot_is_current:
            self._snapshot = self.pool.call("call", "save", None)[0]
            self._snapshot_is_current = True

    def _locate(self, path: str | os.PathLike[str]) -> SeenFile | bytes:
        file = Path(path).expanduser()
        file = file / CHECKPOINT_FILE if file.is_dir() else file
        try:
            seen = SeenFile.at(file)
            return seen if self.pool.sees(seen) else file.read_bytes()
        except OSError as error:
            raise CheckpointError(str(error.strerror).lower()) from error
