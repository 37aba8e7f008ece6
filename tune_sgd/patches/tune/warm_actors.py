"""Without this, an exploit starts its replicas anew."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "_maybe_cache_trial_actor")
def cache_actor(controller: Any, trial: Any) -> Around:
    # Tune caches an actor only for a trial that is already queued, which a paused one is not.
    with ExitStack() as undo:
        if _keeps_warm(controller):
            controller._reuse_actors = True
            undo.enter_context(_room_in_cache(controller, [trial, *controller._paused_trials]))
            if not controller._staged_trials:
                controller._staged_trials.add(trial)
                undo.callback(controller._staged_trials.remove, trial)
        yield None


@workaround(CONTROLLER, "_cleanup_cached_actors")
def keep_cached_actors(controller: Any, force_all: bool = False) -> Around:
    paused = []
    if _keeps_warm(controller) and controller._actor_cache.num_cached_objects:
        # Idle actors of one size must give way to a queued trial of another.
        queued = {trial.placement_group_factory for trial in controller._staged_trials}
        paused = [t for t in controller._paused_trials if queued <= {t.placement_group_factory}]
    with _room_in_cache(controller, paused):
        yield None


def _keeps_warm(controller: Any) -> bool:
    return getattr(controller.scheduler_alg, "keeps_replicas_warm", False)


@contextmanager
def _room_in_cache(controller: Any, trials: Iterable[Any]) -> Iterator[None]:
    requests = [trial.placement_group_factory for trial in trials]
    for request in requests:
        controller._actor_cache.increase_max(request)
    yield
    for request in requests:
        controller._actor_cache.decrease_max(request)
