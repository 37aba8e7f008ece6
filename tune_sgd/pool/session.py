"""`Session`: the typed handle on a pool's runners. It carries a run through lost replicas."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tune_sgd.errors import CheckpointError, ReplicaLostError, ReplicaMemoryError, TuneSGDError
from tune_sgd.pool import transfer
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.recovery import Event, Recovery, Response, State
from tune_sgd.pool.spool import InSpool, Snapshot
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.files import CHECKPOINT_FILE, SeenFile, replacing

if TYPE_CHECKING:
    from tune_sgd.runners.base import Runner

logger = logging.getLogger(__name__)

RunnerT = TypeVar("RunnerT", bound="Runner[Any]")
_T = TypeVar("_T")


class Session(Generic[RunnerT]):
    """Builds the run at the first call, so that a restore which follows costs no second build."""

    def __init__(self, pool: Pool, spec: RunSpec[Any]) -> None:
        self.pool = pool
        self._closed_by = ""
        #: How long the last build of a run took.
        self.build_s = 0.0
        self.begin(spec)

    def begin(self, spec: RunSpec[Any]) -> None:
        """Discards the current model and optimizer, and prepares the replicas for a new trial."""
        self.spec = spec
        self.restarts = 0
        self._setup_s = 0.0
        self._recovery = Recovery()
        #: What has ended the run, though the replicas stay for the next trial.
        self._memory_error: ReplicaMemoryError | None = None

    @property
    def is_closed(self) -> bool:
        return self._recovery.state is State.CLOSED

    def take_setup_time(self) -> float:
        """The seconds spent on starting, building and restoring since this was last called."""
        setup_s = self._setup_s
        self._setup_s = 0.0
        return setup_s

    def start(self) -> None:
        self._attempt(lambda: None)

    def read(self, call: Callable[[RunnerT], _T], retries: int | None = None) -> list[_T]:
        """Makes a call that leaves the run as it is, such as `lambda runner: runner.save(None)`."""
        return self._attempt(lambda: self._call(call), retries)

    def change(
        self, call: Callable[[RunnerT], _T], retries: int | None = None, fatal: bool = False
    ) -> list[_T]:
        """Makes a call that changes the run. With `fatal`, an error in it ends the session."""
        most = self.pool.settings.max_retries if retries is None else retries
        return self._attempt(lambda: self._changing(lambda: self._call(call), most), most, fatal)

    def save(self, path: str | os.PathLike[str], durable: bool = True) -> None:
        def write(partial: Path) -> None:
            if self._is_sharded:
                transfer.save(self.pool, partial)
                return
            target = SeenFile.at(partial) if self.pool.is_beside_caller(every_rank=False) else None
            saved = self._call(lambda runner: runner.save(target))[0]
            if saved is not None:
                partial.write_bytes(saved)

        try:
            with replacing(path, durable) as partial:
                self._attempt(lambda: write(partial))
        except (OSError, CheckpointError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise CheckpointError(
                f"Cannot write {path}: {cause}. Any earlier file there is unchanged."
            ) from error

    def as_bytes(self) -> bytes:
        """What `save` would write."""
        saved = self._attempt(self._snapshot)
        return saved if isinstance(saved, bytes) else saved.path.read_bytes()

    def export(self, checkpoint: Path) -> None:
        """Adds the framework's own files to the folder of a checkpoint that was just saved."""

        def write() -> None:
            is_near = self.pool.is_beside_caller(every_rank=False)
            beside = SeenFile.at(checkpoint) if is_near else None
            for name, content in self._call(lambda runner: runner.export(beside))[0].items():
                with replacing(checkpoint.parent / name, durable=False) as partial:
                    partial.write_bytes(content)

        self._attempt(write)

    def load(self, source: str | os.PathLike[str] | bytes) -> None:
        def load() -> None:
            saved = source if isinstance(source, bytes) else self._locate(source)
            if self._recovery.state is State.UNBUILT:
                self._build(saved)
            else:
                self.pool.call(lambda replica: replica.load(saved))

        start = time.perf_counter()
        setup_s = self._setup_s
        try:
            retries = self.pool.settings.max_retries
            self._attempt(lambda: self._changing(load, retries), needs_run=False)
        except CheckpointError as error:
            name = "the state" if isinstance(source, bytes) else source
            raise CheckpointError(f"Cannot load {name}: {error}.") from error
        self._setup_s = setup_s + time.perf_counter() - start

    def lend_pool(self, use: Callable[[Pool], _T], retries: int | None = None) -> _T:
        """Lets `use` make rehearsals. Meanwhile the replicas set this session's run aside."""

        def lend() -> _T:
            start = time.perf_counter()
            if self._recovery.state is not State.UNBUILT:
                self.pool.call(lambda replica: replica.set_run_aside())
            try:
                return use(self.pool)
            finally:
                self._setup_s += time.perf_counter() - start

        return self._attempt(lend, retries, fatal=True, needs_run=False)

    def move(self, to: Callable[[], Pool], back: Callable[[], Pool]) -> None:
        """Goes on with the same run on the pool from `to`, or from `back` if that one fails."""
        self._attempt(self._take_snapshot)
        self._recovery.on(Event.RANKS_CHANGED)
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

    def regroup(self, change: Callable[[], None]) -> Snapshot | None:
        """Has `change` add or remove ranks. The next call builds the run from what it returns."""
        start = time.perf_counter()
        recovery = self._recovery
        if recovery.state is State.UNSAVED:
            self._attempt(self._take_snapshot)
        change()
        recovery.on(Event.RANKS_CHANGED)
        self._setup_s += time.perf_counter() - start
        return recovery.snapshot

    def start_anew(self, snapshot: Snapshot) -> None:
        """Goes back to a snapshot, on new replicas. The session may have been closed."""
        self.close(force=True)
        self.pool.launcher.settings = self.pool.settings
        self.pool = Pool(self.pool.launcher, self.spec)
        self._recovery = Recovery(snapshot)
        self._memory_error = None
        self.restarts += 1

    def close(self, force: bool = False, cause: str = "shutdown()") -> None:
        if not self.is_closed:
            self._closed_by = cause
            self._recovery.close()
            self.pool.shutdown(force)

    def _attempt(
        self,
        action: Callable[[], _T],
        retries: int | None = None,
        fatal: bool = False,
        needs_run: bool = True,
    ) -> _T:
        if self.is_closed:
            raise TuneSGDError(
                f"These replicas were ended by {self._closed_by}. Create a new trainer, and "
                "restore a checkpoint to go on."
            )
        if self._memory_error is not None:
            raise self._memory_error
        left = self.pool.settings.max_retries if retries is None else retries
        while True:
            started = False
            try:
                self._prepare(needs_run, keep_snapshot=left > 0)
                started = True
                return action()
            except BaseException as error:
                if isinstance(error, ReplicaMemoryError) and self.spec.trial.id:
                    self._memory_error = error
                    self.pool.end_runs()
                    raise
                if not self._recover(error, self._recovery.respond(error, left, started, fatal)):
                    raise
                left -= 1

    def _recover(self, error: BaseException, response: Response) -> bool:
        """Carries out a response. Returns whether the call can be made again."""
        is_loss = isinstance(error, ReplicaLostError)
        if is_loss:
            self.pool.expect_loss()
        # Shards die with their replica.
        may_salvage = response is Response.SALVAGE and not self._is_sharded
        if may_salvage and (snapshot := self.pool.salvage()) is not None:
            self._recovery.on(Event.SNAPSHOT_TAKEN, snapshot)
            response = Response.REPLAY
        if response is Response.REPLAY:
            logger.warning("Recovering, and replaying the call. %s", str(error).split("\n")[0])
            self.restarts += 1
            self._recovery.on(Event.RANKS_CHANGED)
        elif response is not Response.RAISE:
            cause = "the loss of a replica" if is_loss else f"an earlier {type(error).__name__}"
            self.close(force=True, cause=cause)
        return response is Response.REPLAY

    def _prepare(self, needs_run: bool, keep_snapshot: bool) -> None:
        start = time.perf_counter()
        recovery = self._recovery
        may_grow = self.pool.can_grow()
        if recovery.state is State.UNSAVED and (keep_snapshot or may_grow):
            self.pool.form(grow=False)
            self._take_snapshot()
        if self.pool.form(grow=may_grow or recovery.state is State.UNBUILT):
            recovery.on(Event.RANKS_CHANGED)
        if recovery.state is State.UNBUILT:
            if needs_run or recovery.snapshot is not None:
                self._build(recovery.snapshot)
            self._setup_s += time.perf_counter() - start

    def _changing(self, action: Callable[[], _T], retries: int) -> _T:
        try:
            result = action()
            if retries:
                # Part of the call: a replica lost from here on must not take its work with it.
                self._take_snapshot()
            else:
                self._recovery.on(Event.CHANGED)
        except ReplicaLostError:
            raise
        except Exception:
            self._recovery.on(Event.CHANGED)
            raise
        return result

    def _call(self, call: Callable[[RunnerT], _T]) -> list[_T]:
        return self.pool.call(lambda replica: call(cast(RunnerT, replica.runner)))

    @property
    def _is_sharded(self) -> bool:
        return self.spec.is_sharded and self.pool.settings.num_workers > 1

    def _build(self, source: SeenFile | InSpool | Snapshot | None) -> None:
        start = time.perf_counter()
        transfer.build(self.pool, self.spec, source)
        self.build_s = time.perf_counter() - start
        self._recovery.on(Event.BUILT)

    def _take_snapshot(self) -> None:
        self._recovery.on(Event.SNAPSHOT_TAKEN, self._snapshot())

    def _snapshot(self) -> Snapshot:
        return transfer.snapshot(self.pool, self.spec)

    def _locate(self, path: str | os.PathLike[str]) -> SeenFile | InSpool | bytes:
        file = Path(path).expanduser()
        file = file / CHECKPOINT_FILE if file.is_dir() else file
        try:
            if self._is_sharded:
                return transfer.deliver(self.pool, file)
            seen = SeenFile.at(file)
            return seen if self.pool.sees(seen) else file.read_bytes()
        except OSError as error:
            raise CheckpointError(str(error.strerror).lower()) from error
