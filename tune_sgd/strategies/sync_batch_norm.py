"""`SyncBatchNorm` is a collective inside the model, so it must not see a padding batch."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn


class SyncBatchNorms:
    """The models' `SyncBatchNorm` layers. The object is falsy if there are none."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = nn.ModuleList(models).modules()
        self._layers = [each for each in modules if isinstance(each, nn.SyncBatchNorm)]
        self._are_hiding = False

    def __bool__(self) -> bool:
        return bool(self._layers)

    def hide_samples(self, hidden: bool) -> None:
        """While `hidden`, this rank joins each layer's collectives with an empty batch."""
        if hidden == self._are_hiding:
            return
        self._are_hiding = hidden
        for layer in self._layers:
            if hidden:
                vars(layer)["forward"] = functools.partial(_without_samples, layer, layer.forward)
            else:
                del vars(layer)["forward"]


def _without_samples(
    layer: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor
) -> torch.Tensor:
    if not layer.training:
        return forward(inputs)
    # Zeros, in a graph through which the backward pass reaches the layer and its parameters.
    zero = forward(inputs[:0]).sum() + 0 * sum(each.sum() for each in layer.parameters())
    return inputs * 0 + zero
