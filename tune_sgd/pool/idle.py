"""`IdleResources`: how much of a Ray cluster a trial may borrow, and on which machines.

A borrowed replica is a plain actor that is bound to one machine. Ray ends it with its coordinator,
which it would not do for a placement group, and does not show it to the autoscaler.
"""

import collections
import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any

import ray

from tune_sgd.patches.cluster import cluster_status
from tune_sgd.utils.bundles import fits, times_it_fits

logger = logging.getLogger(__name__)

_NAME = "tune_sgd borrowed by "
#: Between two trials, resources are free or asked for during a moment that means nothing.
_SETTLE_S = 0.2
#: Looking at the cluster takes no more than this share of a trial's time.
_LOOKING_SHARE = 0.05


class IdleResources:
    """Looks at the cluster now and then, and shares its free workers fairly between trials."""

    def __init__(self, worker: Mapping[str, float]) -> None:
        self._worker = worker
        group = ray.util.get_current_placement_group()
        self._owner = uuid.uuid4().hex if group is None else group.id.hex()
        #: A machine's id for each worker that fits, as of the last look.
        self._free: list[str] = []
        self._next_look = 0.0
        #: Whether others wait for the kind of resources that a worker takes.
        self._is_wanted = False
        self._unclaimed_since: float | None = None

    def allowance(self, held: int, placement: str, patience_s: float, settle: bool) -> int:
        """See `Launcher.may_borrow`."""
        if settle:
            time.sleep(_SETTLE_S)
        elif time.monotonic() < self._next_look:
            return 0 if self._is_wanted else held
        start = time.monotonic()
        try:
            self._look(placement)
        except Exception as error:
            logger.warning("Cannot see what this Ray has free (%r), so borrowing nothing.", error)
            self._is_wanted = True
            self._next_look = start + 600
            return 0
        more = self._share(patience_s)
        self._next_look = start + (time.monotonic() - start) / _LOOKING_SHARE
        return 0 if self._is_wanted else held + more

    def claim(self) -> tuple[str, str]:
        """A machine that had room at the last look, and a name by which others count the actor."""
        return self._free.pop(0), f"{_NAME}{self._owner} {uuid.uuid4().hex}"

    def _look(self, placement: str) -> None:
        status = cluster_status()
        rooms: dict[Any, dict[str, float]] = {
            node.node_id: {each.resource_name: each.total - each.used for each in usage.usage}
            for node in (*status.active_nodes, *status.idle_nodes)
            if (usage := node.resource_usage) and node.node_status != "DRAINING"
        }
        demands = status.resource_demands
        waiting = _bundles(demands.placement_group_demand) + [
            bundle
            for bundle in _bundles(demands.ray_task_actor_demand)
            if bundle and not fits([*rooms.values()], {}, bundle, 1)
        ]
        self._is_wanted = any(bundle.keys() & self._worker.keys() for bundle in waiting)
        here = ray.get_runtime_context().get_node_id()
        self._free = [
            node
            for node in sorted(rooms, key=lambda node: node != here)
            if not self._is_wanted and (node == here or placement != "STRICT_PACK")
            for _ in range(times_it_fits(self._worker, rooms[node]))
        ]

    def _share(self, patience_s: float) -> int:
        """Leaves each trial like this one an equal part, unless it stays unclaimed for long."""
        if not self._free:
            self._unclaimed_since = None
            return 0
        names = (each["name"] for each in ray.util.list_named_actors(all_namespaces=True))
        loans = collections.Counter(name.split()[-2] for name in names if name.startswith(_NAME))
        groups = {
            key: group["bundles"]
            for key, group in ray.util.placement_group_table().items()
            if group["state"] == "CREATED"
        }
        own = groups.pop(self._owner, None)
        peers = [key for key, bundles in groups.items() if bundles == own]
        due = fair_share(len(self._free), loans[self._owner], [loans[peer] for peer in peers])
        now = time.monotonic()
        self._unclaimed_since = (self._unclaimed_since or now) if due < len(self._free) else None
        is_unclaimed = now - (self._unclaimed_since or now) > patience_s
        return len(self._free) if is_unclaimed else due


def fair_share(free: int, own: int, others: list[int]) -> int:
    """How many of the `free` workers a trial may take, given what it and the `others` hold."""
    part = (free + own + sum(others)) // (len(others) + 1)
    owed = sum(max(0, part - held) for held in others)
    # Its own part comes first, or two trials would each leave the last worker to the other.
    return min(free, max(0, part - own, free - owed))


def _bundles(demands: Any) -> list[dict[str, float]]:
    return [request.bundle for demand in demands for request in demand.bundles_by_count]
