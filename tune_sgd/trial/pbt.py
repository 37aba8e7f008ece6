"""Tune's population-based training, with the defaults and guards that these trials want."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search.sample import Categorical, Float, Integer, Quantized

from tune_sgd.errors import warn
from tune_sgd.patches.tune.base import Controller, is_ours
from tune_sgd.patches.tune.pbt import WithoutReuseAdvice
from tune_sgd.trial import resources


class PopulationBasedTraining(WithoutReuseAdvice):
    """Takes the arguments of Tune's `PopulationBasedTraining`, and differs from it in four ways.

    - It counts in `training_iteration`, and then perturbs after each one unless told otherwise.
    - A mutated value stays inside its range, on its grid, or among its choices.
    - Replicas stay warm through every exploit and pause, whatever `reuse_actors` says.
    - A trial's reservation follows a mutated `num_workers`.
    """

    keeps_replicas_warm = True

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float | None = None,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if perturbation_interval is None:
            perturbation_interval = 1 if time_attr == "training_iteration" else 60
        mutations = _choices_as_lists(hyperparam_mutations or {})
        explore = functools.partial(_explore, mutations, custom_explore_fn)
        timing = time_attr, metric, mode, perturbation_interval, burn_in_period
        mutating = mutations, quantile_fraction, resample_probability, perturbation_factors
        hook = explore if mutations else custom_explore_fn
        super().__init__(*timing, *mutating, hook, *args, **kwargs)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        # Keys that only `hyperparam_mutations` names have just been filled in.
        _reserve_for_config(trial)

    def on_trial_result(
        self, tune_controller: Controller, trial: Trial, result: dict[str, Any]
    ) -> str:
        configs = [(each, each.config) for each in tune_controller.get_trials()]
        decision = super().on_trial_result(tune_controller, trial, result)
        for each, config in configs:
            if each.config is not config:
                _reserve_for_config(each)
        return decision


def _reserve_for_config(trial: Trial) -> None:
    if not is_ours(trial):
        return
    request = trial.get_trainable_cls().default_resource_request(trial.config)
    if request != resources.placeholder_request():
        trial.update_resources(request)
    elif request != trial.placement_group_factory:
        warn(
            f"The mutated config of trial {trial.trial_id} is not valid or can never fit this "
            "Ray, so the trial keeps its reservation. Narrow hyperparam_mutations."
        )


def _choices_as_lists(mutations: Mapping[str, Any]) -> dict[str, Any]:
    # Tune multiplies a value from tune.choice, but moves along a list.
    def convert(space: Any) -> Any:
        if isinstance(space, dict):
            return _choices_as_lists(space)
        return list(space.categories) if isinstance(space, Categorical) else space

    return {name: convert(space) for name, space in mutations.items()}


def _explore(
    mutations: Mapping[str, Any], users_function: Callable[..., Any] | None, config: dict[str, Any]
) -> Any:
    config = _confined(config, mutations)
    return config if users_function is None else users_function(config)


def _confined(value: Any, space: Any) -> Any:
    if isinstance(space, dict):
        return {key: _confined(item, space.get(key)) for key, item in value.items()}
    if not isinstance(space, Float | Integer):
        return value
    lower = space.lower
    upper = space.upper
    sampler = space.get_sampler()
    if isinstance(sampler, Quantized):
        # The grid includes the upper bound.
        least, most = (bound / sampler.q for bound in (lower, upper))
        steps = round(value / sampler.q)
        steps = steps if math.isinf(least) else max(steps, math.ceil(least - 1e-9))
        steps = steps if math.isinf(most) else min(steps, math.floor(most + 1e-9))
        value = steps * sampler.q
    elif isinstance(space, Integer):
        upper -= 1
    return space.cast(min(max(value, lower), upper))
