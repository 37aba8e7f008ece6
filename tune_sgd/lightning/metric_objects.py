"""Keeping torchmetrics objects from counting a sample twice."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torchmetrics import Metric


def metrics_in(module: nn.Module, callbacks: Iterable[Any]) -> dict[str, Metric]:
    """The torchmetrics objects of a module and of the callbacks, by name."""
    owners = {"module": module}
    for holder in (module, *callbacks):
        fields = {key: value for key, value in vars(holder).items() if key != "_modules"}
        owners |= _held(type(holder).__name__, fields)
    found: dict[int, tuple[str, Metric]] = {}
    for owner, holder in owners.items():
        for name, each in holder.named_modules():
            if isinstance(each, Metric):
                found.setdefault(id(each), (f"{owner}.{name}", each))
    return dict(found.values())


def _held(name: str, value: Any, depth: int = 3) -> dict[str, nn.Module]:
    """The modules in `value`, which may be in plain dicts and lists."""
    if isinstance(value, nn.Module):
        return {name: value}
    found: dict[str, nn.Module] = {}
    if depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, nn.Module | dict | list | tuple):
                found |= _held(f"{name}.{key}", item, depth - 1)
    return found


def undoing_updates(metrics: Iterable[Metric]) -> Callable[[], None]:
    """Returns a function that resets the metrics' states to what they are now."""
    states = [(metric, copy.deepcopy(metric.metric_state)) for metric in metrics]

    def undo() -> None:
        for metric, state in states:
            for name, value in state.items():
                setattr(metric, name, value)

    return undo
