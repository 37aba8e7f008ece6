"""Workarounds for how Tune reserves, caches and reuses its trials' actors."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.air.execution.resources.placement_group import PlacementGroupResourceManager
from ray.tune.experiment import Trial

from tune_sgd.patches.cluster import remove_group, wait_until_removable
from tune_sgd.patches.tune.base import CONTROLLER, Around, Controller, preparation, workaround
from tune_sgd.patches.tune.needs import keeps_warm, reuses_actors

#: For each controller, its cached actors that have been told to give back what they borrowed.
_told: "weakref.WeakKeyDictionary[Controller, set[Any]]" = weakref.WeakKeyDictionary()


class _CarefulResourceManager(PlacementGroupResourceManager):
    """Tune asks for a group for each pending trial, and cancels it when an actor is reused."""

    def cancel_resource_request(self, resource_request: Any) -> None:
        staged = self._request_to_staged_pgs[resource_request]
        if not staged:
            super().cancel_resource_request(resource_request)
            return
        group = staged.pop()
        wait_until_removable(group)
        # Tune takes any of the staged groups, so it is shown this one alone.
        self._request_to_staged_pgs[resource_request] = {group}
        try:
            super().cancel_resource_request(resource_request)
        finally:
            self._request_to_staged_pgs[resource_request] = staged

    def clear(self) -> None:
        for staged in self._request_to_staged_pgs.values():
            while staged and ray.is_initialized():
                remove_group(staged.pop())
        super().clear()


@preparation
def cancel_carefully(controller: Controller) -> None:
    """Without this, Ray loses CPUs or GPUs when a trial's request is cancelled."""
    manager = controller._actor_manager._resource_manager
    if type(manager) is PlacementGroupResourceManager:
        # Read here, where a renamed attribute costs only a warning.
        manager._request_to_staged_pgs  # noqa: B018
        manager.__class__ = _CarefulResourceManager


@workaround(CONTROLLER, "_trial_task_failure", reuses_actors)
def count_death_once(controller: Controller, trial: Trial, exception: Exception) -> Around:
    """Without this, a trial that takes over an actor which has died is never retried."""
    # Tune handles the death of the actor, and then that of its `reset` call as a second failure.
    is_second = trial in controller._resetting_trials and trial not in controller._trial_to_actor
    if is_second:
        controller._resetting_trials.remove(trial)
    yield is_second


@workaround(CONTROLLER, "_maybe_add_actors", reuses_actors)
def tell_idle_actors(controller: Controller) -> Around:
    """Without this, a paused or stopped trial keeps the workers that it borrowed."""
    # Tune caches an actor without calling it. One that the next trial takes at once stays warm.
    yield None
    idle = {actor for each in controller._actor_cache._cached_objects.values() for actor in each}
    for actor in idle - _told.get(controller, set()):
        live = controller._actor_manager._live_actors_to_ray_actors_resources.get(actor)
        if live and hasattr(live[0], "_give_back"):
            live[0]._give_back.remote()
    _told[controller] = idle


@workaround(CONTROLLER, "_maybe_cache_trial_actor", keeps_warm)
def cache_actor(controller: Controller, trial: Trial) -> Around:
    """Without this, a trial that pauses or is cloned starts its replicas anew."""
    # Tune caches an actor only for a trial that is already queued, which a paused one is not.
    with ExitStack() as undo:
        if keeps_warm(controller):
            controller._reuse_actors = True
            undo.enter_context(_room_in_cache(controller, [trial, *controller._paused_trials]))
            if not controller._staged_trials:
                controller._staged_trials.add(trial)
                undo.callback(controller._staged_trials.remove, trial)
        yield None


@workaround(CONTROLLER, "_cleanup_cached_actors", keeps_warm)
def keep_cached_actors(controller: Controller, force_all: bool = False) -> Around:
    """Without this, a paused trial's replicas end before it goes on."""
    paused = []
    if keeps_warm(controller) and controller._actor_cache.num_cached_objects:
        # Idle actors of one size must give way to a queued trial of another.
        queued = {trial.placement_group_factory for trial in controller._staged_trials}
        paused = [t for t in controller._paused_trials if queued <= {t.placement_group_factory}]
    with _room_in_cache(controller, paused):
        yield None


@contextmanager
def _room_in_cache(controller: Controller, trials: Iterable[Trial]) -> Iterator[None]:
    requests = [trial.placement_group_factory for trial in trials]
    for request in requests:
        controller._actor_cache.increase_max(request)
    yield
    for request in requests:
        controller._actor_cache.decrease_max(request)
