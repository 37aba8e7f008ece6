"""What a sweep aims at: its metrics, their modes and its last iteration.

Tune tells a trainable none of these, and its snapshot lacks the mode. `sweep` binds them to its
trainable. Under `tune.run` and `Tuner`, the workarounds here deliver them.
"""

import inspect
import math
import weakref
from collections.abc import Iterable
from typing import Any

from ray import tune
from ray.tune import result, schedulers
from ray.tune.experiment import Trial
from ray.tune.stopper import CombinedStopper, MaximumIterationStopper

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.tune.base import (
    CONTROLLER,
    Around,
    Controller,
    preparation,
    trainable_of,
    workaround,
)
from tune_sgd.patches.tune.needs import is_plain_tune
from tune_sgd.patches.tune.searches import searched_by, searchers_in
from tune_sgd.patches.tune.storage import TrialGoal
from tune_sgd.storage.history import GOAL_KEY

#: A metric's name and its mode. Either may be unknown.
_Ranking = tuple[str | None, str | None]
_ITERATION = "training_iteration"
_run_keys: "weakref.WeakKeyDictionary[Controller, dict[str, str]]" = weakref.WeakKeyDictionary()
_WITH_MODE = (
    schedulers.ASHAScheduler,
    schedulers.HyperBandScheduler,
    schedulers.MedianStoppingRule,
    schedulers.PopulationBasedTraining,
)


def goal_of_sweep(
    scheduler: schedulers.TrialScheduler | None, metric: str, mode: str, limit: int | None
) -> TrialGoal:
    """The goal of `sweep`'s arguments, together with the scheduler's own metric and `max_t`."""
    with warning_if_changed("a report that lacks the scheduler's metric ends the sweep"):
        return _goal([(metric, mode), _ranking(scheduler)], [limit, most_iterations(scheduler)])
    return TrialGoal({metric: mode}, limit or math.inf)


def scheduler_mode(scheduler: Any) -> str | None:
    """None if the scheduler ranks nothing, or has not been given a mode yet."""
    if isinstance(scheduler, schedulers.ResourceChangingScheduler):
        return scheduler_mode(scheduler._base_scheduler)
    if isinstance(scheduler, _WITH_MODE):
        return scheduler._mode
    return getattr(scheduler, "_mode", None)  # A user's scheduler may follow Tune's habit.


def most_iterations(scheduler: Any) -> int | None:
    """ASHA's `max_t`. None for another scheduler, or if it counts something else."""
    is_asha = isinstance(scheduler, schedulers.ASHAScheduler)
    return scheduler._max_t if is_asha and scheduler._time_attr == _ITERATION else None


@preparation
def store_mode(controller: Controller) -> None:
    """Without this, a sweep's folder does not say whether its metric was to rise or to fall."""
    # Tune's snapshot holds the controller's attributes, and a restore brings them back.
    if not getattr(controller, GOAL_KEY, None) and is_plain_tune(controller):
        known = (ranking for ranking in _rankings(controller) if ranking[1])
        setattr(controller, GOAL_KEY, next(map(list, known), None))


@workaround(CONTROLLER, "_schedule_trial_reset", is_plain_tune)
def tell_reused_actor(controller: Controller, trial: Trial, *_: Any, **__: Any) -> Around:
    """Without this, a report that lacks the sweep's metric ends the whole sweep."""
    yield from tell_new_actor(controller, trial)


@workaround(CONTROLLER, "_schedule_trial_actor", is_plain_tune)
def tell_new_actor(controller: Controller, trial: Any) -> Around:
    """Without this, a report that lacks the sweep's metric ends the whole sweep."""
    limits = [
        trial.stopping_criterion.get(_ITERATION),
        most_iterations(controller.scheduler_alg),
        *_limits_of(controller._stopper),
    ]
    # The storage is the one thing that Tune sends to the actor beside the config. Tune's snapshot
    # pickles it, so this is a plain tuple.
    goal = _goal(_rankings(controller), limits)
    trial.storage.tune_sgd_goal = tuple(goal._replace(run_key=_run_key(controller, trial)))
    yield None


def _run_key(controller: Controller, trial: Trial) -> str:
    """One for each trainable of a run."""
    trainable: Any = trainable_of(trial)
    keys = _run_keys.setdefault(controller, {})
    if trial.trainable_name not in keys:
        keys[trial.trainable_name] = trainable._announce(searched_by(controller))
    return keys[trial.trainable_name]


def _goal(rankings: Iterable[_Ranking], limits: Iterable[float | None]) -> TrialGoal:
    """If several rank by one metric, the first that has a mode decides."""
    modes: dict[str, str | None] = {}
    for metric, mode in rankings:
        if metric and metric not in (result.DEFAULT_METRIC, *result.AUTO_RESULT_KEYS):
            modes[metric] = modes.get(metric) or (mode if mode in ("min", "max") else None)
    return TrialGoal(modes, min(filter(None, limits), default=math.inf))


def _ranking(scheduler: schedulers.TrialScheduler | None) -> _Ranking:
    return (scheduler.metric if scheduler else None), scheduler_mode(scheduler)


def _rankings(controller: Controller) -> list[_Ranking]:
    """The rankings of the run, of the run that it resumes, of the scheduler and of the searcher."""
    scheduler = controller.scheduler_alg
    rankings = [
        (controller._metric or scheduler.metric, _mode_of_run()),
        getattr(controller, GOAL_KEY, None) or (None, None),
        _ranking(scheduler),
    ]
    searcher = searchers_in(controller.search_alg)[-1]
    metric = searcher.metric
    mode = getattr(searcher, "mode", None)
    if isinstance(metric, list | tuple):
        return [*rankings, *zip(metric, mode or [None] * len(metric), strict=False)]
    return [*rankings, (metric, mode)]


def _mode_of_run() -> str | None:
    """Reads `tune.run`'s frame, since under the default scheduler no object keeps its mode."""
    code = inspect.unwrap(tune.run).__code__
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals["mode"] if frame else None


def _limits_of(stopper: tune.Stopper) -> list[int]:
    if isinstance(stopper, CombinedStopper):
        return [limit for each in stopper._stoppers for limit in _limits_of(each)]
    return [stopper._max_iter] if isinstance(stopper, MaximumIterationStopper) else []
