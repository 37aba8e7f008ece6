"""What a sweep searches and whether it pauses trials, as the check needs to know."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.tune import schedulers
from ray.tune.search.sample import Categorical, Domain, Function

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.tune.base import Controller
from tune_sgd.utils.configs import Path, leaves

_SAMPLES = 4
_PAUSING = (
    schedulers.HyperBandScheduler,
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)


class Searched(NamedTuple):
    """A sweep, as the driver sees it."""

    #: For each searched key, some of its values. Unless that is a grid, the list ends in `...`.
    values: dict[Path, list[Any]]
    #: Code that is given the config, outside the trial.
    readers: list[Any]
    scheduler: object = None
    trials: float = 2
    is_resumed: bool = False
    #: Whether trials begin from a checkpoint that the user has named.
    restores: bool = False

    @property
    def has_pausing_scheduler(self) -> bool:
        """Only Tune's own are known here."""
        return isinstance(self.scheduler, _PAUSING)


def searched_in(space: Mapping[str, Any], scheduler: object = None) -> Searched:
    values: dict[Path, list[Any]] = _mutated(scheduler)
    readers: list[Callable[..., Any]] = []
    for path, value in leaves(space):
        if path[-1] == "grid_search":
            values[path[:-1]] = list(value)
        elif isinstance(value, Function):
            values[path] = [...]
            readers.append(value.func)
        elif isinstance(value, Categorical):
            values[path] = [*value.categories, ...]
        elif isinstance(value, Domain):
            rng: Any = np.random.default_rng(0)
            values[path] = [*(value.sample(random_state=rng) for _ in range(_SAMPLES)), ...]
    return Searched(values, readers, scheduler)


def searched_by(controller: Controller) -> Searched:
    """Under `tune.run` and `Tuner`, from the trials that Tune has made so far."""
    trials = controller.get_trials()
    values = _mutated(controller.scheduler_alg)
    readers: list[Any] = []
    with warning_if_changed("a searched key that nothing reads goes unnoticed"):
        resolvers = (controller._placeholder_resolvers or {}).values()
        readers += [each._fn.func for group in resolvers for each in group if hasattr(each, "_fn")]
        readers += _stop_functions(controller._stopper)
        searchers = searchers_in(controller.search_alg)
        # Optuna's define-by-run function may suggest a value only to derive others from it.
        if not any(callable(getattr(each, "_space", None)) for each in searchers):
            for trial in trials:
                for path, value in _evaluated(trial.config, trial.evaluated_params):
                    values.setdefault(path, []).append(value)
    return Searched(
        values,
        readers,
        controller.scheduler_alg,
        max(len(trials), controller.search_alg.total_samples),
        is_resumed=any(trial.last_result.get("training_iteration") for trial in trials),
        restores=any(trial.restore_path for trial in trials),
    )


def _evaluated(config: Any, names: Mapping[str, Any], path: Path = ()) -> Iterator[Any]:
    """The config's values that Tune names among the searched, by their keys joined with "/"."""
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if "/".join(map(str, (*path, key))) in names:
            yield (*path, key), value
        else:
            yield from _evaluated(value, names, (*path, key))


def _stop_functions(stopper: object) -> list[Any]:
    """The user's own stoppers, and the function that Tune's holds."""
    inner = [each for part in getattr(stopper, "_stoppers", ()) for each in _stop_functions(part)]
    return [stopper, getattr(stopper, "_fn", None), *inner]


def searchers_in(outer: Any) -> list[Any]:
    """`outer` and the searchers that it wraps, as a ConcurrencyLimiter does, innermost last."""
    inner = getattr(outer, "searcher", None)
    return [outer] if inner is None else [outer, *searchers_in(inner)]


def _mutated(scheduler: object) -> dict[Path, list[Any]]:
    mutations = getattr(scheduler, "_hyperparam_mutations", None) or {}
    return {path: [...] for path, _ in leaves(mutations)}
