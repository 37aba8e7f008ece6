"""num_workers=0: one replica in the calling process. It imports torch."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rank_info import RankInfo
from tune_sgd.distributed.rendezvous import Rendezvous, select_device
from tune_sgd.pool.calls import Call
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply
from tune_sgd.pool.replica import Replica
from tune_sgd.utils.seeding import isolated_rng
from tune_sgd.utils.serialization import Serialized

# A process has one default group, so all replicas in it share that. It lets an operator's own
# collectives run here as they do in a real pool.
_rendezvous = Rendezvous()
_members: set[int] = set()


class InProcessLauncher(Launcher):
    """Makes the calling process the one replica."""

    def launch(self, slots: range) -> list[ReplicaHandle]:
        return [_InProcessHandle("0" if self.settings.use_gpu else None)]


class _InProcessReplica(Replica):
    """Leaves the process's environment, threads and allocator as they are."""

    def start(self, runner: str, hook: Serialized | None, gpus: Sequence[str], cpus: int) -> float:
        if hook is not None:
            hook.load()()
        self._import(runner)
        return 0.0

    def listen(self, address: str, timeout_s: float) -> int:
        return 0

    def join(self, info: RankInfo) -> None:
        info = RankInfo(gpu_index=info.gpu_index)
        if not dist.is_initialized():
            interface = os.environ.get("GLOO_SOCKET_IFNAME")
            _rendezvous.join(info)
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
            os.environ.update({"GLOO_SOCKET_IFNAME": interface} if interface else {})
        _members.add(id(self))
        self._attach(Communicator(0, 1, select_device(info.gpu_index), info.backend))

    def leave(self) -> None:
        pass


class _InProcessHandle(ReplicaHandle):
    def __init__(self, gpu: str | None) -> None:
        self._replica = _InProcessReplica(gpu)
        super().__init__(slot=0)

    def send(self, call: Call) -> Reply:
        """Raises at once, with the original error as the cause, so that a debugger can reach it."""
        try:
            with isolated_rng():
                return self.probe(call)
        except Exception as error:
            raise Failure.of(error).as_error(rank=0) from error

    def probe(self, call: Call) -> Reply:
        reply: Future[Any] = Future()
        reply.set_result(self._replica.call(call.path, *call.args))
        return reply

    def kill(self) -> None:
        self._replica.end_run()
        _members.discard(id(self._replica))
        if not _members:
            _rendezvous.leave()
