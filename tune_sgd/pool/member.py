"""The coordinator's handle on one replica actor."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tune_sgd.pool.actor import PROBE, ReplicaActor
from tune_sgd.pool.placement import Slot
from tune_sgd.pool.seating import Host


@functools.cache
def _actor_class() -> Any:
    options: dict[str, Any] = {"concurrency_groups": {PROBE: 1}}
    return ray.remote(**options)(ReplicaActor)


class Member:
    """Creating one starts its actor, as soon as its slot has room."""

    def __init__(self, slot: Slot, resources: Mapping[str, float], replaces: bool = False) -> None:
        self.slot = slot
        #: Whether it takes the place of a replica that was lost.
        self.replaces = replaces
        custom = dict(resources)
        self._actor = (
            _actor_class()
            .options(
                num_cpus=custom.pop("CPU", 0),
                num_gpus=custom.pop("GPU", 0),
                memory=custom.pop("memory", None),
                resources=custom,
                scheduling_strategy=PlacementGroupSchedulingStrategy(slot.group, slot.bundle),
            )
            .remote()
        )
        #: Ready once the actor runs. Its value is the `Host`.
        self.placed = self.send("describe")
        self.host: Host | None = None
        #: Its CUDA_VISIBLE_DEVICES, fixed when it starts. None until then.
        self.gpus: list[str] | None = None
        #: Ready once it has left a group that broke.
        self.left: ray.ObjectRef[Any] | None = None

    @property
    def host_name(self) -> str:
        return self.host.name if self.host else "a machine not yet known"

    def never_ran(self) -> bool:
        try:
            ray.get(self.placed, timeout=0)
        except RayError as error:
            return not isinstance(error, GetTimeoutError)
        return False

    def send(self, method: str, *args: Any) -> ray.ObjectRef[Any]:
        return self._actor.run.remote(method, *args)  # type: ignore[no-any-return]

    def probe(self, method: str) -> ray.ObjectRef[Any]:
        return getattr(self._actor, method).options(concurrency_group=PROBE).remote()  # type: ignore[no-any-return]

    def kill(self) -> None:
        ray.kill(self._actor)
