"""How the trials of an earlier space count towards random search in a new one."""

import collections
import json
from collections.abc import Mapping
from typing import Any

from ray.tune.search.sample import Categorical, Domain, Function

from tune_sgd.search.space import Config, covers
from tune_sgd.search.variants import variants
from tune_sgd.storage import history
from tune_sgd.utils.configs import leaves


class EarlierDraws:
    """Trials with the same random values make one sample, which should cover the whole grid."""

    def __init__(self, space: Mapping[str, Any], configs: list[Config]) -> None:
        self.configs = configs
        #: How many of `num_samples` they have begun.
        self.samples = 0
        #: The new points of the grid, for those of their draws that the new space could give.
        self.missing: list[Config] = []
        draws = collections.defaultdict(list)
        for config in configs:
            draws[text_of(_with_draw(space, config, keeps_grid=False))].append(config)
        for same_draw in draws.values():
            points = collections.Counter(_grid_point(space, each) for each in same_draw)
            repeats = max(points.values())
            self.samples += repeats
            if _could_give(space, same_draw[0]):
                for config in variants(_with_draw(space, same_draw[0], keeps_grid=True), seed=0):
                    self.missing += [config] * (repeats - points[_grid_point(space, config)])


def text_of(config: Any) -> str:
    return json.dumps(history.encode(config), sort_keys=True)


def _is_grid(node: Any) -> bool:
    return isinstance(node, Mapping) and "grid_search" in node


def _with_draw(space: Any, config: Any, keeps_grid: bool) -> Any:
    """The space, with the config's values in place of its distributions."""
    if _is_grid(space) or isinstance(space, Function):
        return space if keeps_grid else None
    if isinstance(space, Mapping) and isinstance(config, Mapping):
        return {key: _with_draw(value, config.get(key), keeps_grid) for key, value in space.items()}
    return config


def _grid_point(space: Mapping[str, Any], config: Config) -> str:
    grids = [path[:-1] for path, _ in leaves(space) if path[-1] == "grid_search"]
    values = dict(leaves(config))
    return text_of([[v for path, v in values.items() if path[: len(g)] == g] for g in grids])


def _could_give(space: Any, value: Any) -> bool:
    if _is_grid(space) or isinstance(space, Function):
        return True
    if isinstance(space, Categorical):
        return any(covers(value, option) for option in space.categories)
    if isinstance(space, Domain):
        return not hasattr(space, "lower") or bool(space.is_valid(value))
    if isinstance(space, Mapping) and isinstance(value, Mapping):
        return all(_could_give(each, value.get(key)) for key, each in space.items())
    return covers(value, space)
