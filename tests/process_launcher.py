"""Replicas as plain processes on this machine, with no Ray. They are forked from one server that
has imported torch, so all but the first start in milliseconds.
"""

import gc
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from tune_sgd.pool.calls import Call
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply
from tune_sgd.pool.replica import Replica

#: What the server imports before it forks. One that cannot be imported is passed over.
PRELOAD = [
    "torch._dynamo",
    "tune_sgd.runners.function.runner",
    "tune_sgd.runners.operator.runner",
    __name__,
]


class ProcessLauncher(Launcher):
    def launch(self, slots: range) -> list[ReplicaHandle]:
        return [_ProcessHandle(slot, self._gpu_of(slot), self._gpus()) for slot in slots]

    def _gpus(self) -> list[str]:
        names = os.getenv("HIP_VISIBLE_DEVICES") or os.getenv("CUDA_VISIBLE_DEVICES") or ""
        return [name for name in names.split(",") if name]

    def _gpu_of(self, slot: int) -> str | None:
        if not (share := self.settings.resources.get("GPU")):
            return None
        index = slot // int(1 / share)
        visible = self._gpus()
        return visible[index] if visible[index:] else str(index)


class _ProcessHandle(ReplicaHandle):
    def __init__(self, slot: int, gpu: str | None, gpus: list[str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        (self._calls, calls), (self._probes, probes) = context.Pipe(), context.Pipe()
        self._process = context.Process(target=_main, args=(calls, probes, gpu, gpus), daemon=True)
        self._process.start()
        calls.close()
        probes.close()
        # A thread for each connection keeps its calls in order, and the caller from blocking.
        self._caller, self._prober = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        super().__init__(slot)

    def send(self, call: Call) -> Reply:
        return self._caller.submit(self._round_trip, self._calls, cloudpickle.dumps(call))

    def probe(self, call: Call) -> Reply:
        return self._prober.submit(self._round_trip, self._probes, cloudpickle.dumps(call))

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def _round_trip(self, connection: Connection, request: bytes) -> Any:
        try:
            connection.send_bytes(request)
            # A fork of a dead replica may hold the connection open, so watch the process too.
            if connection not in wait([connection, self._process.sentinel]):
                raise EOFError
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            return Failure("lost", "Its process has ended.")
        return cloudpickle.loads(reply)


def _main(calls: Connection, probes: Connection, gpu: str | None, gpus: list[str]) -> None:
    gc.freeze()
    # As in a Ray worker, a replica may have loader subprocesses.
    multiprocessing.current_process().daemon = False
    replica = Replica(gpu, gpus)
    threading.Thread(target=_serve, args=(probes, replica.call), daemon=True).start()
    _serve(calls, replica.run)


def _serve(connection: Connection, run: Any) -> None:
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError):
            os._exit(0)  # The coordinator is gone.
        try:
            path, args = cloudpickle.loads(request)
            reply = cloudpickle.dumps(run(path, *args))
        except Exception as error:
            reply = cloudpickle.dumps(Failure.of(error))
        connection.send_bytes(reply)
