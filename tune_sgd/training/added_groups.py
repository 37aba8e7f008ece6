"""Parameter groups that the loop adds, as when it unfreezes a backbone at some epoch.

A resumed loop starts from the top, and may never again pass the line that added one.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from tune_sgd.checkpoint.encoding import decode
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.schedule import base_rate
from tune_sgd.training.state import TrainState
from tune_sgd.utils.metrics import plain


class AddedGroups:
    """Adds a checkpoint's added groups again, and ignores the loop's own repeat of that."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        optimizers = state.strategy.optimizers
        #: How many groups each optimizer has as the loop begins.
        self.built = [len(optimizer.param_groups) for optimizer in optimizers]
        self._first = [dict(optimizer.param_groups[0]) for optimizer in optimizers]
        self._restored: set[tuple[Optimizer, torch.Tensor]] = set()
        for optimizer in optimizers:
            add = functools.partial(self._add, optimizer, optimizer.add_param_group)
            optimizer.add_param_group = add  # type: ignore[method-assign]

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Collective. Adds the groups that the saved run had added."""
        by_name = {name: parameter for parameter, name in self._state.names().items()}
        options = decode(saved["schedule"]["built"])
        optimizers = self._state.strategy.optimizers
        groups = saved["optimizer_parameters"]
        for index, (optimizer, names) in enumerate(zip(optimizers, groups, strict=False)):
            for number in range(saved["built_groups"][index], len(names)):
                own = set(parameters_of(optimizer))
                known = (by_name[name] for name in names[number] if name in by_name)
                if parameters := [parameter for parameter in known if parameter not in own]:
                    adapted = _adapted(
                        options[index, number], options[index, 0], self._first[index]
                    )
                    optimizer.add_param_group({**adapted, "params": parameters})
                    self._restored |= {(optimizer, parameter) for parameter in parameters}

    def _add(self, optimizer: Optimizer, add: Callable[[Any], None], group: dict[str, Any]) -> None:
        given = group["params"]
        group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
        bare = [each[1] if isinstance(each, tuple) else each for each in group["params"]]
        if not bare or any((optimizer, parameter) not in self._restored for parameter in bare):
            add(group)
            self._state.strategy.follow_optimizers()


def _adapted(
    options: Mapping[str, Any], old_first: Mapping[str, Any], new_first: Mapping[str, Any]
) -> dict[str, Any]:
    """An added group's options, changed as the config has changed those of the first group."""
    adapted = dict(options)
    for name, value in options.items():
        if name in ("lr", "initial_lr"):
            if value and (old := base_rate(old_first)) not in (0, new := base_rate(new_first)):
                adapted[name] = value * new / old
        elif name in new_first and plain(value) == plain(old_first.get(name)):
            adapted[name] = new_first[name]
    return adapted
