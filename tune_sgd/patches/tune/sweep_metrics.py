"""Without this, a report that lacks the sweep's metric ends the whole sweep.

A trial would also start replicas to grow into just before its last iteration.
"""

import math
from typing import Any

from ray.tune.result import AUTO_RESULT_KEYS, DEFAULT_METRIC, TRAINING_ITERATION

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround

_NOT_THE_USERS = {None, DEFAULT_METRIC, *AUTO_RESULT_KEYS}


@workaround(CONTROLLER, "_schedule_trial_actor")
def tell_new_actor(controller: Any, trial: Any) -> Around:
    _tell(controller, trial)
    yield None


@workaround(CONTROLLER, "_schedule_trial_reset")
def tell_reused_actor(controller: Any, trial: Any, *args: Any, **kwargs: Any) -> Around:
    _tell(controller, trial)
    yield None


def _tell(controller: Any, trial: Any) -> None:
    """Tune tells a trainable no metric. Its storage is the one thing sent beside the config."""
    searched = controller._search_alg.metric
    names = [controller._metric, controller._scheduler_alg.metric]
    names += searched if isinstance(searched, list | tuple) else [searched]
    wanted = dict.fromkeys(name for name in names if name not in _NOT_THE_USERS)
    trial.storage.tune_sgd_metrics = tuple(wanted)
    trial.storage.tune_sgd_last_iteration = _last_iteration(controller, trial)


def _last_iteration(controller: Any, trial: Any) -> float:
    scheduler, stopper = controller._scheduler_alg, controller._stopper
    limits = [trial.stopping_criterion.get(TRAINING_ITERATION)]
    limits += [getattr(s, "_max_iter", None) for s in getattr(stopper, "_stoppers", [stopper])]
    if getattr(scheduler, "_time_attr", None) == TRAINING_ITERATION:
        limits.append(getattr(scheduler, "_max_t", None))
    return min(filter(None, limits), default=math.inf)
