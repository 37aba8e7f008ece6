"""Tune's searcher for Optuna, for a space that has a sweep file's own distributions too."""

from typing import Any

from ray import tune
from ray.tune.search.optuna import OptunaSearch as TunesSearch

from tune_sgd.search.distributions import ByQuantile
from tune_sgd.utils.configs import leaves


class OptunaSearch(TunesSearch):
    """For each of those, it searches the quantile."""

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        self._given = config
        return super().set_search_properties(metric, mode, _as_quantiles(config), **spec)

    def add_evaluated_point(self, parameters: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, ByQuantile) for _, each in leaves(getattr(self, "_given", {}))):
            raise NotImplementedError("A value does not tell its quantile.")
        super().add_evaluated_point(parameters, *args, **kwargs)

    def suggest(self, trial_id: str) -> Any:
        # One that an earlier release has stored has no such attribute.
        return _as_values(super().suggest(trial_id), getattr(self, "_given", None))


def _as_quantiles(space: Any) -> Any:
    if isinstance(space, dict):
        return {key: _as_quantiles(value) for key, value in space.items()}
    return tune.uniform(0, 1) if isinstance(space, ByQuantile) else space


def _as_values(suggested: Any, space: Any) -> Any:
    if isinstance(suggested, dict) and isinstance(space, dict):
        return {key: _as_values(value, space.get(key)) for key, value in suggested.items()}
    return space.quantile(suggested) if isinstance(space, ByQuantile) else suggested
