"""The Ray actor that a replica runs in. It loads torch only once its environment is set."""

from __future__ import annotations

import gc
import importlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray

from tune_sgd.parcel import Parcel
from tune_sgd.pool.seating import Host
from tune_sgd.replica.allocator import keep_freed_memory
from tune_sgd.replica.failure import Failure

if TYPE_CHECKING:
    from tune_sgd.replica.process import RankProcess

#: Calls in this group are answered while the replica is busy.
PROBE = "probe"


class ReplicaActor:
    def __init__(self) -> None:
        self._process: RankProcess | None = None
        self._thread = threading.get_ident()

    def run(self, method: str, *args: Any) -> Any:
        """The method's result, or a `Failure`: an exception itself may not survive pickling."""
        self._thread = threading.get_ident()
        try:
            return getattr(self if hasattr(self, method) else self._process, method)(*args)
        except BaseException as error:
            failure = Failure.of(error)
            # Its frames would keep the process group, and so its sockets, alive.
            traceback.clear_frames(error.__traceback__)
            return failure

    def describe(self) -> Host:
        gpus = ray.get_gpu_ids()
        return Host(
            node_id=ray.get_runtime_context().get_node_id(),
            address=ray.util.get_node_ip_address(),
            name=socket.gethostname(),
            pid=os.getpid(),
            gpu=str(gpus[0]) if gpus else None,
        )

    def start(
        self, worker_class: str, hook: Parcel | None, gpus: Sequence[str], threads: int
    ) -> None:
        # Ray leaves all GPUs visible to an actor that has none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
        keep_freed_memory()
        if hook is not None:
            hook.open()()
        # Imports allocate much and free little, so collecting during them is wasted, and so is
        # looking at their objects in each later collection.
        gc.disable()
        try:
            from tune_sgd.replica.process import RankProcess

            # The first optimizer would import it, after other ranks have begun to wait.
            importlib.import_module("torch._dynamo")
            self._process = RankProcess(worker_class)
        finally:
            gc.freeze()
            gc.enable()

    def leave(self) -> None:
        if self._process is not None:
            self._process.leave()

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def progress(self) -> tuple[int, int | None] | None:
        return None if self._process is None else self._process.progress()
