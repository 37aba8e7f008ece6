"""Keeping torchmetrics objects from counting a sample twice."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torchmetrics import Metric


def metrics_in(module: nn.Module, callbacks: Iterable[Any]) -> dict[str, Metric]:
    """The torchmetrics objects of a module and of the callbacks, by name."""
    owners = {"module": module} | {
        f"{type(callback).__name__}.{name}": value
        for callback in callbacks
        for name, value in vars(callback).items()
        if isinstance(value, nn.Module)
    }
    return {
        f"{owner}.{name}": each
        for owner, holder in owners.items()
        for name, each in holder.named_modules()
        if isinstance(each, Metric)
    }


def undoing_updates(metrics: Iterable[Metric]) -> Callable[[], None]:
    """Returns a function that resets the metrics' states to what they are now."""
    states = [(metric, copy.deepcopy(metric.metric_state)) for metric in metrics]

    def undo() -> None:
        for metric, state in states:
            for name, value in state.items():
                setattr(metric, name, value)

    return undo


class Overrides:
    """Replaces one attribute of some metrics for a while."""

    def __init__(self, name: str, value: Any) -> None:
        self._name = name
        self._value = value
        self._originals: dict[int, tuple[Metric, Any]] = {}

    def set(self, metrics: Iterable[Metric]) -> None:
        """Overrides the attribute on these metrics, and restores it on all others."""
        for metric, original in self._originals.values():
            setattr(metric, self._name, original)
        self._originals = {id(each): (each, getattr(each, self._name)) for each in metrics}
        for metric, _ in self._originals.values():
            setattr(metric, self._name, self._value)
