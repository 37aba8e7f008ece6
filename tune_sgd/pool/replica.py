"""`Replica`: what runs in each of a pool's processes. It imports torch only in `start`."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import pkgutil
import shutil
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tune_sgd.distributed.rank_info import LOOPBACK, RankInfo
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.process import keep_freed_memory, show_gpus
from tune_sgd.pool.ranks import Locations, ReplicaLocation, visible_gpus
from tune_sgd.pool.spool import InSpool, Spool
from tune_sgd.settings.spec import RunSpec
from tune_sgd.training.trackers import TrackerRuns
from tune_sgd.utils import tracker_runs
from tune_sgd.utils.files import SeenFile
from tune_sgd.utils.serialization import Serialized

if TYPE_CHECKING:
    from tune_sgd.distributed.communicator import Communicator
    from tune_sgd.runners.base import Runner, Saved
    from tune_sgd.runners.rehearsal.notes import Notes
    from tune_sgd.runners.rehearsal.stage import Stage
    from tune_sgd.training.switches import Switches


class Replica:
    """Holds the process group, the runner and torch's global switches, which outlive a trial."""

    #: Made when the replica first joins a group.
    runner: Runner[Any]
    #: Set from a check's first rehearsal to `end_rehearsals`.
    stage: Stage

    def __init__(self, gpu: str | None = None, machine_gpus: Sequence[str] = ()) -> None:
        self._gpu = gpu
        self._machine_gpus = tuple(machine_gpus)
        self._thread = threading.get_ident()
        self._comm: Communicator | None = None
        self._was_sharded = False
        self._trackers: TrackerRuns | None = None
        #: The runner whose run waits for a check to end, with its switches and trackers.
        self._aside: tuple[Runner[Any], Switches, TrackerRuns | None] | None = None
        #: A sharded run's checkpoint, on its way to or from another machine.
        self._spool: Spool | None = None

    def run(self, path: tuple[str, ...], *args: Any) -> Any:
        """Makes a `Call`. An error comes back as a `Failure`, since it may not survive pickling."""
        self._thread = threading.get_ident()
        try:
            return self.call(path, *args)
        except BaseException as error:
            failure = Failure.of(error)
            # Its frames would keep the process group, and so its sockets, alive.
            traceback.clear_frames(error.__traceback__)
            return failure

    def call(self, path: tuple[str, ...], *args: Any) -> Any:
        method: Any = functools.reduce(getattr, path, self)
        return method(*args)

    def locate(self) -> ReplicaLocation:
        return ReplicaLocation(
            "local", LOOPBACK, socket.gethostname(), self._gpu, self._machine_gpus
        )

    def start(self, runner: str, hook: Serialized | None, gpus: Sequence[str], cpus: int) -> float:
        """Prepares the process. Returns its CPU seconds, which other starts do not inflate."""
        # Ray leaves all GPUs visible to an actor that has none.
        show_gpus(gpus)
        os.environ.update(OMP_NUM_THREADS=str(cpus), MKL_NUM_THREADS=str(cpus))
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(cpus)
        keep_freed_memory()
        if hook is not None:
            if gpus and (cuda := importlib.import_module("torch.cuda")).is_available():
                # Or "cuda" in the hook would be the same GPU for all of a machine's ranks.
                cuda.set_device(gpus.index(self.locate().gpu))
            hook.load()()
        # Imports allocate much and free little, so collecting during them is wasted, and so is
        # looking at their objects in each later collection.
        gc.disable()
        try:
            # The first optimizer would import it, after other ranks have begun to wait.
            importlib.import_module("torch._dynamo")
            self._import(runner)
        finally:
            gc.freeze()
            gc.enable()
        from tune_sgd.data.pickling import prepare_subprocesses
        from tune_sgd.data.shared_memory import use_nameless_blocks

        # For the loaders that a trial does not rebuild, such as Composer's.
        use_nameless_blocks()
        prepare_subprocesses()
        return time.process_time()

    def start_beside(
        self, runner: str, hook: Serialized | None, others: Locations, cpus: int
    ) -> tuple[ReplicaLocation, list[str]]:
        """Starts in order to join the replicas at `others` later. Returns its place and GPUs."""
        location = self.locate()
        gpus = visible_gpus(location, [*others, location], may_grow=True)
        self.start(runner, hook, gpus, cpus)
        return location, gpus

    def listen(self, address: str, timeout_s: float) -> int:
        return self._rendezvous.listen(address, timeout_s)

    def join(self, info: RankInfo) -> str | None:
        """Joins a new group. Returns why it is on gloo, if it should have been on shared memory."""
        os.environ.update(info.environment())
        comm, fallback = self._rendezvous.join(info)
        self._attach(comm)
        return fallback

    def leave(self) -> None:
        """Closes this rank's connections, which frees the ranks that are waiting for it."""
        if self._comm is not None:
            self.runner.detach()
            has_control_group = self._comm.control is not None
            self._comm.close()
            self._comm = None
            if has_control_group:
                gc.collect()  # Its sockets must be closed before NCCL waits for the other ranks.
        if hasattr(self, "_rendezvous"):
            self._rendezvous.leave()
            # Gloo has no abort: its sockets close only when the last reference to it is gone.
            gc.collect()

    def build(self, spec: RunSpec[Any], saved: Saved | InSpool | None) -> None:
        from tune_sgd.training.import_switches import keeping_imported

        if spec.rehearsal is None:
            self.end_rehearsals()  # A lost replica may have kept a check from its end.
        self.end_run()
        self._switches.restore(spec.switches.load() if spec.switches else None)
        self._trackers = TrackerRuns()
        if spec.rehearsal is None and spec.settings.trains_in_replica:
            tracker_runs.continue_run(spec.trial.run_id(self.runner.comm.rank))
        is_sharded = spec.is_sharded and self.runner.comm.size > 1
        if is_sharded != self._was_sharded:
            keep_freed_memory(is_sharded)
            self._was_sharded = is_sharded
        state = None if saved is None else self._read(saved)
        notes_files = spec.trial.notes_files and not self.runner.comm.rank
        if spec.rehearsal is not None:
            self._stage_for(spec.rehearsal.scratch).begin(spec.rehearsal, self.runner)
        with (
            self.runner.files.recording() if notes_files else contextlib.nullcontext(),
            keeping_imported(self._switches),
        ):
            self.runner.set_up(spec, state)
        if spec.rehearsal is not None:
            self.stage.begin_training()

    def set_run_aside(self) -> None:
        """Keeps the current run as it is, until `end_rehearsals`."""
        assert self._comm is not None
        self.runner.detach()
        self._aside = self.runner, type(self._switches)(), self._trackers
        self._trackers = None
        self.runner = self._runner_class(self._comm)

    def end_rehearsal(self) -> Notes | None:
        if not hasattr(self, "stage"):
            return None  # It has replaced a replica that the kernel killed.
        notes = self.stage.notes()
        self.end_run()
        self.stage.end()
        return notes

    def end_rehearsals(self) -> None:
        if hasattr(self, "stage"):
            self.stage.close()
            del self.stage
        if self._aside is not None:
            self.runner.tear_down()
            self.runner, switches, self._trackers = self._aside
            self._aside = None
            switches.restore()
            if self._comm is not None:
                self.runner.attach(self._comm)

    def remove_scratch(self, folder: str) -> None:
        """Call it once all ranks have ended their rehearsals, since they share the folder."""
        shutil.rmtree(folder, ignore_errors=True)

    def load(self, saved: Saved | InSpool) -> None:
        self.runner.load_state_dict(self._read(saved))

    def end_run(self) -> None:
        if hasattr(self, "runner"):
            self.runner.tear_down()
            if self._trackers is not None:
                self._trackers.end()
                self._trackers = None
            # A run is full of cycles, and holds GPU memory and loader subprocesses.
            gc.collect()
            if (cuda := sys.modules["torch"].cuda).is_initialized():
                # Or a replica on part of a GPU would keep the memory of its largest trial.
                cuda.empty_cache()
                cuda.reset_peak_memory_stats()

    def close(self) -> None:
        self.end_rehearsals()
        self.end_run()
        self.leave()

    def sees(self, file: SeenFile) -> bool:
        return file.is_here()

    def spool(self, chunk: bytes | None = None) -> SeenFile:
        """Begins a temporary file of this replica's, or adds a chunk to it."""
        if chunk is None or self._spool is None:
            self._spool = Spool()
        self._spool.append(chunk or b"")
        return SeenFile.at(self._spool.path)

    def unspool(self, offset: int) -> bytes:
        """The temporary file's chunk at `offset`. Past its end, the file is dropped."""
        chunk = self._spool.read(offset) if self._spool else b""
        if not chunk:
            self._spool = None
        return chunk

    def progress(self) -> tuple[int, int | None] | None:
        return self.runner.progress() if hasattr(self, "runner") else None

    def stack(self) -> str:
        threads = self._thread, self.runner.loop_thread() if hasattr(self, "runner") else None
        frames = [frame for each in threads if (frame := sys._current_frames().get(each or 0))]
        return "".join(line for frame in frames for line in traceback.format_stack(frame))

    def _stage_for(self, scratch: str) -> Stage:
        from tune_sgd.runners.rehearsal.stage import Stage

        if not hasattr(self, "stage"):
            self.stage = Stage(scratch)
        return self.stage

    def _read(self, saved: Saved | InSpool) -> dict[str, Any]:
        spool = self._spool
        self._spool = None
        if isinstance(saved, InSpool):
            assert spool is not None
            saved = SeenFile.at(spool.path)
        return self.runner.read(saved)

    def _import(self, runner: str) -> None:
        from tune_sgd.distributed.rendezvous import Rendezvous
        from tune_sgd.training.switches import Switches

        self._runner_class = pkgutil.resolve_name(runner)
        self._rendezvous = Rendezvous()
        self._switches = Switches()

    def _attach(self, comm: Communicator) -> None:
        if hasattr(self, "runner"):
            self.runner.attach(comm)
        else:
            self.runner = self._runner_class(comm)
        self._comm = comm
