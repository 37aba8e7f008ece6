"""One searched value as a place between 0 and 1, where a model can measure distances."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.tune.search.sample import Categorical, Domain
from scipy.special import ndtri

from tune_sgd.utils.metrics import is_number

_CELLS = 1024
_MIDDLES = (np.arange(_CELLS) + 0.5) / _CELLS


class _AtQuantiles(np.random.Generator):
    """Given to one of Tune's distributions, it has that return the values at these quantiles."""

    def __init__(self, quantiles: np.ndarray) -> None:
        super().__init__(np.random.PCG64(0))
        self._quantiles = quantiles

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + (high - low) * self._quantiles

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return loc + scale * ndtri(self._quantiles)

    def integers(self, low: Any, high: Any, size: Any = None) -> Any:  # type: ignore[override]
        return np.floor(self.uniform(low, high)).astype(int)


class Range:
    """A distribution of numbers. A value's place is its quantile, so a log scale stays one."""

    is_ordered = True

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        table = domain.sample(size=_CELLS, random_state=_AtQuantiles(_MIDDLES))
        self._values, first, cell_values, counts = np.unique(
            np.asarray(table, float), return_index=True, return_inverse=True, return_counts=True
        )
        self._places = (first + counts / 2) / _CELLS
        #: How many values it has, as far as they can be told apart.
        self.size = len(self._values) if len(self._values) < _CELLS else math.inf
        self._cell_places = self._places[cell_values]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.uniform(size=count)

    def snapped(self, places: np.ndarray) -> np.ndarray:
        """Places that give the same value become equal."""
        places = np.clip(places, _MIDDLES[0], _MIDDLES[-1])
        is_discrete = self.size < _CELLS
        return np.where(is_discrete, self._cell_places[(places * _CELLS).astype(int)], places)  # type: ignore[no-any-return]

    def value_at(self, place: float) -> Any:
        value = self._domain.sample(random_state=_AtQuantiles(np.array([place])))
        return value.item() if isinstance(value, np.generic) else value

    def place_of(self, value: float) -> float:
        return float(np.interp(value, self._values, self._places))


class Choice:
    """A choice or a grid. Numbers are in order, and any other two options are equally far apart."""

    def __init__(self, domain: Categorical, options: Sequence[Any]) -> None:
        self.options = options
        self.is_ordered = all(map(is_number, options))
        self._by_place = np.argsort(options) if self.is_ordered else np.arange(len(options))
        self.places = (np.argsort(self._by_place) + 0.5) / len(options)
        # The copy keeps any probabilities.
        self._draws = copy.copy(domain)
        self._draws.categories = list(self.places)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.atleast_1d(self._draws.sample(size=count, random_state=rng))

    def snapped(self, places: np.ndarray) -> np.ndarray:
        count = len(self.options)
        return np.sort(self.places)[np.clip(places * count, 0, count - 1).astype(int)]  # type: ignore[no-any-return]

    def value_at(self, place: float) -> Any:
        return self.options[self._by_place[int(place * len(self.options))]]
