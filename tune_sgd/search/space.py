"""`Space`: one of Tune's spaces as a unit cube, with a point for each config."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.tune.search.sample import Categorical, Domain, Function
from ray.tune.search.variant_generator import parse_spec_vars

from tune_sgd.errors import SettingsError
from tune_sgd.search.dimensions import Choice, Range
from tune_sgd.search.variants import variants
from tune_sgd.settings.checks import plain_scalar
from tune_sgd.storage import history
from tune_sgd.utils.metrics import is_number

Config = dict[str, Any]
_NOT_GIVEN: Any = object()
#: The place of a value that a config lacks, since it belongs to an option that was not chosen.
_UNUSED = 0.5


class Space:
    """A grid counts as a choice. What `tune.sample_from` gives is drawn, and is no dimension."""

    def __init__(self, space: Mapping[str, Any]) -> None:
        #: Each with its column in a point.
        self.dimensions: dict[Range | Choice, int] = {}
        #: For a dimension inside an option, the choices that lead to it.
        self._conditions: dict[Range | Choice, tuple[tuple[Choice, int], ...]] = {}
        self.has_functions = False
        self._tree = self._parsed(space, ())
        #: How many configs it has. It may be infinite.
        self.size = _size_of(self._tree)
        self.is_ordered = np.array([each.is_ordered for each in self.dimensions], bool)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        points = np.empty((count, len(self.dimensions)))
        for dimension, column in self.dimensions.items():
            points[:, column] = dimension.draw(rng, count)
        return points

    def snapped(self, points: np.ndarray) -> np.ndarray:
        """Points that give the same config become equal."""
        points = points.copy()
        for dimension, column in self.dimensions.items():
            points[:, column] = dimension.snapped(points[:, column])
            for choice, option in self._conditions[dimension]:
                is_unused = points[:, self.dimensions[choice]] != choice.places[option]
                points[is_unused, column] = _UNUSED
        return points

    def config_at(
        self, point: np.ndarray, rng: np.random.Generator, given: Any = _NOT_GIVEN
    ) -> Config:
        """The values that are `given` stay as they are, also outside their ranges."""
        config: Config = self._value(self._tree, point, given)
        seed = int(rng.integers(2**32))
        return next(variants(config, seed)) if self.has_functions else config

    def point_of(self, config: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
        """What the config lacks, or has no place for, is drawn."""
        point = self.draw(rng, 1)[0]
        self._locate(self._tree, config, point)
        return self.snapped(point[None])[0]  # type: ignore[no-any-return]

    def has_place_for(self, config: Mapping[str, Any]) -> bool:
        """False if the config has none of a choice's options, so that its place there is drawn."""
        point = np.full(len(self.dimensions), math.nan)
        self._locate(self._tree, config, point)
        always = [column for each, column in self.dimensions.items() if not self._conditions[each]]
        return not np.isnan(point[always]).any()

    def _parsed(self, node: Any, conditions: tuple[tuple[Choice, int], ...]) -> Any:
        """The space with a dimension in place of each distribution."""
        if isinstance(node, Mapping) and "grid_search" in node:
            node = Categorical(node["grid_search"])
        # A dict of another class stays as it is, unless something in it is searched.
        if type(node) is dict or (isinstance(node, dict) and any(parse_spec_vars(node)[1:])):
            return {key: self._parsed(value, conditions) for key, value in node.items()}
        if type(node) in (list, tuple):
            return type(node)(self._parsed(value, conditions) for value in node)
        self.has_functions |= isinstance(node, Function)
        if isinstance(node, Function) or not isinstance(node, Domain):
            return node
        if isinstance(node, Categorical) and not node.categories:
            raise SettingsError("The space has a choice or a grid with no option. Give it one.")
        if isinstance(node, Categorical):
            dimension: Range | Choice = Choice(node, [*map(plain_scalar, node.categories)])
        else:
            dimension = Range(node)
        self.dimensions[dimension] = len(self.dimensions)
        self._conditions[dimension] = conditions
        if isinstance(dimension, Choice):
            dimension.options = [
                self._parsed(option, (*conditions, (dimension, number)))
                for number, option in enumerate(dimension.options)
            ]
        return dimension

    def _value(self, node: Any, point: np.ndarray, given: Any) -> Any:
        if isinstance(node, Range | Choice):
            value = node.value_at(point[self.dimensions[node]])
            fits = given is _NOT_GIVEN or self._locate(value, given, point.copy())
            return self._value(value, point, given) if fits else given
        if type(node) is dict and (given is _NOT_GIVEN or isinstance(given, Mapping)):
            own = {} if given is _NOT_GIVEN else dict(given)
            return own | {k: self._value(v, point, own.get(k, _NOT_GIVEN)) for k, v in node.items()}
        if type(node) in (list, tuple) and given is _NOT_GIVEN:
            return type(node)(self._value(each, point, given) for each in node)
        return node if given is _NOT_GIVEN else given

    def _locate(self, node: Any, value: Any, point: np.ndarray) -> bool:
        """Writes the value's places into `point`. Returns whether `node` could have given it."""
        if isinstance(node, Range):
            value = plain_scalar(value)
            if fits := is_number(value) and math.isfinite(value):
                point[self.dimensions[node]] = node.place_of(value)
            return fits
        if isinstance(node, Choice):
            return self._locate_option(node, value, point)
        if type(node) is dict and isinstance(value, Mapping):
            fitting = [k in node and self._locate(node[k], v, point) for k, v in value.items()]
            return all(fitting)
        if type(node) in (list, tuple) and isinstance(value, list | tuple):
            fitting = [self._locate(*pair, point) for pair in zip(node, value, strict=False)]
            return all(fitting) and len(node) == len(value)
        return isinstance(node, Function) or _is_same(node, plain_scalar(value))

    def _locate_option(self, choice: Choice, value: Any, point: np.ndarray) -> bool:
        column = self.dimensions[choice]
        # Two functions may have one name, so the very object comes first.
        options = zip(choice.options, choice.places, strict=True)
        for option, place in sorted(options, key=lambda pair: pair[0] is not value):
            if self._locate(option, value, point):
                point[column] = place
                return True
        if choice.is_ordered and is_number(value):
            point[column] = choice.places[np.abs(np.subtract(choice.options, value)).argmin()]
        return False


def _size_of(node: Any) -> float:
    if isinstance(node, Choice):
        return sum(map(_size_of, node.options))
    if isinstance(node, Range | Function):
        return getattr(node, "size", math.inf)
    parts = node.values() if type(node) is dict else node if type(node) in (list, tuple) else ()
    return math.prod(map(_size_of, parts))


def covers(config: Any, given: Any) -> bool:
    """Whether `config` has all the values that are `given`."""
    if isinstance(config, Mapping) and isinstance(given, Mapping):
        return all(key in config and covers(config[key], given[key]) for key in given)
    return _is_same(plain_scalar(config), plain_scalar(given))


def _is_same(one: Any, other: Any) -> bool:
    """Objects go by their names, since one from a stored config is a copy."""
    return one is other or bool(history.encode(one) == history.encode(other))
