"""The distributions of a sweep file that Tune lacks, as domains of Tune's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ray.tune.search.sample import Categorical, Float, Sampler


class ByQuantile(Float):
    """Any distribution, by its quantile function. A searcher can search the quantile instead."""

    def __init__(self, description: str, quantile: Callable[[float], float]) -> None:
        super().__init__(quantile(0), quantile(1))
        self.description = description
        self.quantile = quantile
        self.set_sampler(_AtRandomQuantile())

    @property
    def domain_str(self) -> str:
        return self.description


class _AtRandomQuantile(Sampler):
    def sample(
        self, domain: Any, config: Any = None, size: int = 1, random_state: Any = None
    ) -> Any:
        values = [domain.quantile(float(each)) for each in _uniform(random_state, size)]
        return values if size > 1 else values[0]


def weighted(values: Sequence[Any], probabilities: Sequence[float]) -> Categorical:
    domain = Categorical(values)
    domain.set_sampler(_Weighted(probabilities))
    return domain


class _Weighted(type(Categorical([0]).get_sampler())):  # type: ignore[misc]
    """A kind of Tune's uniform sampler, since searchers accept no other for a choice."""

    def __init__(self, probabilities: Sequence[float]) -> None:
        self._ends = np.cumsum(probabilities) / sum(probabilities)

    def sample(
        self, domain: Any, config: Any = None, size: int = 1, random_state: Any = None
    ) -> Any:
        places = np.searchsorted(self._ends[:-1], _uniform(random_state, size), side="right")
        values = [domain.categories[place] for place in places]
        return values if size > 1 else values[0]


def _uniform(random_state: Any, size: int) -> Any:
    """Tune passes a seed, a generator, its own wrapper of one, or None for NumPy's global one."""
    if isinstance(random_state, int):
        random_state = np.random.default_rng(random_state)
    return (np.random if random_state is None else random_state).uniform(size=size)
