"""Reserving a bundle of a Ray placement group for each replica."""

import dataclasses
import logging
import weakref
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from tune_sgd.errors import SettingsError
from tune_sgd.patches.cluster import may_autoscale, remove_group
from tune_sgd.pool import capacity
from tune_sgd.pool.start_ray import init
from tune_sgd.settings.groups import PoolSettings

logger = logging.getLogger(__name__)


class Bundle(NamedTuple):
    """One bundle of a placement group."""

    group: PlacementGroup
    #: -1 lets Ray choose among the group's bundles.
    number: int


class Reservation:
    """The placement groups of a pool that Tune did not reserve for."""

    def __init__(self, settings: PoolSettings, replicas_per_bundle: int = 1) -> None:
        self._settings = settings
        self._replicas_per_bundle = replicas_per_bundle
        self._bundle = {name: n * replicas_per_bundle for name, n in settings.resources.items()}
        self._groups: list[PlacementGroup] = []
        # A placement group outlives its handle, so a forgotten trainer would hold its CPUs.
        weakref.finalize(self, _remove, self._groups).atexit = False

    def check(self, replicas: int) -> None:
        """Raises if this many replicas can never be placed. Starts Ray if they need it."""
        if not replicas:
            return
        init()
        bundle = {"CPU": 0.0} | self._bundle
        count = replicas // self._replicas_per_bundle
        pool = dataclasses.replace(self._settings, num_workers=count, resources_per_worker=bundle)
        if (outer := _enclosing_group()) is not None:
            taken = ray.get_runtime_context().get_assigned_resources()
            first, *others = outer.bundle_specs
            free = [{name: n - taken.get(name, 0) for name, n in first.items()}, *others]
            if problem := capacity.shortfall(free, pool, owner="the enclosing placement group"):
                raise SettingsError(f"{problem} In a sweep, use PyTorchTrainer.as_trainable.")
        elif problem := capacity.shortfall(capacity.cluster_nodes(), pool):
            if not may_autoscale():
                raise SettingsError(problem)
            logger.warning("Waiting for the cluster to grow: %s", problem)

    def add(self, replicas: int) -> list[Bundle]:
        if not replicas:
            return []
        if (outer := _enclosing_group()) is not None:
            return [Bundle(outer, -1)] * replicas
        bundles = [self._bundle] * (replicas // self._replicas_per_bundle)
        self._groups.append(ray.util.placement_group(bundles, strategy="PACK"))
        return [Bundle(self._groups[-1], n // self._replicas_per_bundle) for n in range(replicas)]

    def holds(self, bundle: Bundle) -> bool:
        return bundle.group in self._groups

    def release(self) -> None:
        _remove(self._groups)


def _enclosing_group() -> PlacementGroup | None:
    """The group that this process's children must stay inside, as in a function trainable."""
    if ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        return ray.util.get_current_placement_group()
    return None


def _remove(groups: list[PlacementGroup]) -> None:
    while groups:
        group = groups.pop()
        if ray.is_initialized():
            remove_group(group)
