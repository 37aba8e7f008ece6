"""Workarounds for a trial that has run out of memory, which Tune takes for an accident."""

import weakref

from ray.exceptions import OutOfMemoryError, RayActorError
from ray.tune.experiment import Trial

from tune_sgd.errors import ReplicaMemoryError
from tune_sgd.patches.tune.base import CONTROLLER, TRIAL, Around, Controller, workaround
from tune_sgd.patches.tune.needs import reuses_actors
from tune_sgd.utils import memory

#: For each trial, the kernel's kills up to the start of its current iteration.
_kills: "weakref.WeakKeyDictionary[Trial, memory.KernelKills]" = weakref.WeakKeyDictionary()
#: The trials whose coordinator was killed for memory. With `num_workers=0` it holds the model.
_killed: "weakref.WeakSet[Trial]" = weakref.WeakSet()


def was_killed(trial: Trial) -> bool:
    return trial in _killed


@workaround(CONTROLLER, "_schedule_trial_train", lambda controller: True)
def count_kills(controller: Controller, trial: Trial) -> Around:
    """Without this, a coordinator that the kernel kills for memory is retried."""
    _kills[trial] = memory.KernelKills()
    yield None


@workaround(TRIAL, "handle_error", lambda controller: True)
def forbid_retry(trial: Trial, exc: Exception | None = None) -> Around:
    """Without this, a config that needs too much memory is retried up to max_failures times."""
    has_died = isinstance(exc, RayActorError) and trial in _kills
    if isinstance(exc, OutOfMemoryError) or (has_died and _kills[trial].has_risen()):
        _killed.add(trial)
    if was_killed(trial) or _is_replicas_lack(exc):
        trial.max_failures = 0
    yield None


@workaround(CONTROLLER, "_schedule_trial_stop", reuses_actors)
def keep_pool(controller: Controller, trial: Trial, exception: Exception | None = None) -> Around:
    """Without this, the trial after one that ran out of memory starts its replicas anew."""
    if _is_replicas_lack(exception) and trial in controller._trial_to_actor:
        controller._actor_manager.clear_actor_task_futures(controller._trial_to_actor[trial])
        controller._maybe_cache_trial_actor(trial)
    yield None


def _is_replicas_lack(error: Exception | None) -> bool:
    return isinstance(getattr(error, "cause", None), ReplicaMemoryError)
