"""Where the ends of a searched range lie, for telling the user that a winner is at one."""

from collections.abc import Mapping
from typing import Any

from ray.tune.search.sample import Categorical, Domain, Function, Normal

from tune_sgd.search.dimensions import Range
from tune_sgd.settings.checks import plain_scalar
from tune_sgd.utils.metrics import is_number

#: The quantiles that bound a range's ends, its outer twentieths and its outer fifths.
_QUANTILES = (0, 0.05, 0.2, 0.8, 0.95, 1 - 1e-12)
#: Of fewer values, each is at an edge.
_FEWEST = 3


def edges_of(value: Any) -> list[float] | None:
    """The values at those quantiles. None unless `value` is a bounded range of numbers."""
    if isinstance(value, Mapping) and "grid_search" in value:
        value = Categorical(value["grid_search"])
    if isinstance(value, Categorical):
        options = [*map(plain_scalar, value.categories)]
        if not all(map(is_number, options)) or len(set(options)) < _FEWEST:
            return None
        return [min(options)] * 3 + [max(options)] * 3
    if not isinstance(value, Domain) or isinstance(value, Function):
        return None
    sampler = value.get_sampler()
    is_normal = isinstance(getattr(sampler, "sampler", sampler), Normal)
    if is_normal or "normal" in getattr(value, "description", ""):
        return None
    dimension = Range(value)
    if dimension.size < _FEWEST:
        return None
    return [float(f"{dimension.value_at(place):.9g}") for place in _QUANTILES]
