"""Without this, a report that lacks the sweep's metric ends the whole sweep."""

from typing import Any

from ray.tune.result import AUTO_RESULT_KEYS, DEFAULT_METRIC

from tune_sgd.trial.patches.base import CONTROLLER, Around, is_ours, workaround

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
    if is_ours(trial):
        searched = controller._search_alg.metric
        names = [controller._metric, controller._scheduler_alg.metric]
        names += searched if isinstance(searched, list | tuple) else [searched]
        wanted = dict.fromkeys(name for name in names if name not in _NOT_THE_USERS)
        trial.storage.tune_sgd_metrics = tuple(wanted)
