"""What kind of run a controller drives, which decides the workarounds that it needs.

In doubt the answer is yes: a scheduler or stopper of the user's may hold one of Tune's inside.
"""

from typing import Any

from ray.tune import schedulers, stopper

from tune_sgd.patches.tune.base import Controller, trainable_of

_NEVER_PAUSE = (schedulers.FIFOScheduler, schedulers.ASHAScheduler)
_NEVER_CLONE = (
    *_NEVER_PAUSE,
    schedulers.HyperBandForBOHB,
    schedulers.HyperBandScheduler,
    schedulers.MedianStoppingRule,
    schedulers.PopulationBasedTrainingReplay,
)


def is_plain_tune(controller: Controller) -> bool:
    """Under `tune.run` or `Tuner`. `sweep` binds a goal to its trainable, and resumes by itself."""
    return getattr(trainable_of(controller.get_trials()[-1]), "_bound_goal", None) is None


def may_pause(controller: Controller) -> bool:
    return type(controller.scheduler_alg) not in _NEVER_PAUSE


def may_clone(controller: Controller) -> bool:
    return type(controller.scheduler_alg) not in _NEVER_CLONE


def has_stopper(controller: Controller) -> bool:
    return not isinstance(controller._stopper, stopper.NoopStopper)


def keeps_warm(controller: Controller) -> bool:
    """Our PBT asks for it, and `sweep` does for any scheduler."""
    return getattr(controller.scheduler_alg, "keeps_replicas_warm", False)


def reuses_actors(controller: Controller) -> bool:
    return controller._reuse_actors or keeps_warm(controller)


def checkpoint_config(controller: Controller) -> Any:
    """The newest trial's `CheckpointConfig`, since `sweep` gives its own to each trial."""
    return controller.get_trials()[-1].run_metadata.checkpoint_manager.checkpoint_config
