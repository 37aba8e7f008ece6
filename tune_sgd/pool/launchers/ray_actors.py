"""Replicas as Ray actors, each pinned to a bundle of a placement group."""

import functools
import socket
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
    SchedulingStrategyT,
)

from tune_sgd.patches.cluster import machine_gpus
from tune_sgd.patches.local_ray import shim
from tune_sgd.patches.ray_data import check_pipelines
from tune_sgd.pool.calls import Call
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.idle import IdleResources
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply
from tune_sgd.pool.launchers.ray_objects import RaySerialized
from tune_sgd.pool.placement import Bundle, Reservation
from tune_sgd.pool.ranks import ReplicaLocation
from tune_sgd.pool.replica import Replica
from tune_sgd.settings.groups import PoolSettings

_WAKE_S = 1.0


class RayLauncher(Launcher):
    """Starts replicas in a trial's bundles, in a reservation of its own, or on idle workers."""

    serialized = RaySerialized

    def __init__(self, settings: PoolSettings, replicas_per_machine: int = 1) -> None:
        super().__init__(settings)
        self._reservation = Reservation(settings, replicas_per_machine)
        #: One for each slot. A trial gives those that Tune reserved; others are added on demand.
        self.bundles: list[Bundle] = []

    def check_room(self, replicas: int) -> None:
        self._reservation.check(replicas)

    def launch(self, slots: range) -> list[ReplicaHandle]:
        self.bundles += self._reservation.add(max(0, slots.stop - len(self.bundles)))
        return [self._start(n, PlacementGroupSchedulingStrategy(*self.bundles[n])) for n in slots]

    def may_borrow(self, held: int, placement: str, patience_s: float, settle: bool) -> int:
        return self._idle.allowance(held, placement, patience_s, settle)

    def borrow(self, slot: int) -> ReplicaHandle:
        node, name = self._idle.claim()
        return self._start(slot, NodeAffinitySchedulingStrategy(node, soft=False), name)

    def _start(
        self, slot: int, place: SchedulingStrategyT, name: str | None = None
    ) -> ReplicaHandle:
        custom = dict(self.settings.resources)
        actor_class = _actor_class().options(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            scheduling_strategy=place,
            name=name,
            runtime_env={"env_vars": {shim.FORK: "0"}} if self.needs_new_processes else None,
        )
        return _ActorHandle(slot, actor_class.remote())

    @functools.cached_property
    def _idle(self) -> IdleResources:
        return IdleResources(self.settings.resources)

    def release(self) -> None:
        self.bundles = [each for each in self.bundles if not self._reservation.holds(each)]
        self._reservation.release()

    def wait(self, replies: Sequence[Reply], count: int, timeout_s: float) -> list[Reply]:
        # Ray keeps the error of a signal's handler (an alarm's, say) until its wait is over, and
        # then wraps it in a SystemError. So each wait is short.
        deadline = time.monotonic() + timeout_s
        while replies:
            left_s = max(0.0, deadline - time.monotonic())
            try:
                ready, _ = ray.wait([*replies], num_returns=count, timeout=min(left_s, _WAKE_S))
            except SystemError as error:
                raise error.__cause__ or error from None
            if len(ready) >= count or left_s <= _WAKE_S:
                return ready
        return []

    def result(self, reply: Reply) -> Any:
        try:
            return ray.get(reply)
        except RayTaskError as error:
            return Failure("code", str(error.cause), str(error))
        except OutOfMemoryError as error:
            return Failure("memory", "Ray has killed it, as its machine was full.", str(error))
        except RayError as error:
            return Failure("lost", f"Ray says: {error}")

    def share(self, call: Call) -> Call:
        # One copy in the object store serves all ranks.
        return Call(call.path, tuple(ray.put(a) if isinstance(a, bytes) else a for a in call.args))

    def own_node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def describe_room(self) -> str:
        free = ray.available_resources()
        return f"Ray has free: { ({name: free.get(name, 0.0) for name in ('CPU', 'GPU')}) }"

    @property
    def is_running(self) -> bool:
        return bool(ray.is_initialized())


class ReplicaActor(Replica):
    """A replica that knows its place in the Ray cluster."""

    def __init__(self) -> None:
        super().__init__()
        check_pipelines()

    def locate(self) -> ReplicaLocation:
        node = ray.get_runtime_context().get_node_id()
        gpu = next(map(str, ray.get_gpu_ids()), None)
        address = ray.util.get_node_ip_address()
        return ReplicaLocation(
            node, address, socket.gethostname(), gpu, machine_gpus() if gpu else ()
        )

    # Declared here, since Ray Client refuses a concurrency group as a call's option.
    @ray.method(concurrency_group="probe")
    def probe(self, path: tuple[str, ...], *args: Any) -> Any:
        return self.call(path, *args)


@functools.cache
def _actor_class() -> Any:
    options: dict[str, Any] = {"concurrency_groups": {"probe": 1}}
    return ray.remote(**options)(ReplicaActor)


class _ActorHandle(ReplicaHandle):
    def __init__(self, slot: int, actor: Any) -> None:
        self._actor = actor
        super().__init__(slot)

    def send(self, call: Call) -> Reply:
        return self._actor.run.remote(call.path, *call.args)

    def probe(self, call: Call) -> Reply:
        return self._actor.probe.remote(call.path, *call.args)

    def kill(self) -> None:
        ray.kill(self._actor)
