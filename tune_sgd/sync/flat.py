"""strategy="ddp" for a model that fits in one bucket: one sum after the backward pass.

DDP would have nothing to overlap with that pass, and its bookkeeping shows in so small a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tune_sgd.settings import StepSettings
from tune_sgd.sync.base import Sync, unused_parameters_error
from tune_sgd.sync.group import weigh

#: The size of DDP's first bucket.
_MOST_BYTES = 1 << 20


def suits(models: Sequence[nn.Module], settings: StepSettings) -> bool:
    together = nn.ModuleList(models)
    size = sum(parameter.nbytes for parameter in together.parameters())
    return (
        size <= min(_MOST_BYTES, settings.grad_shard_bytes or _MOST_BYTES)
        and not settings.find_unused_parameters
        and not any(getattr(module, "sparse", False) is True for module in together.modules())
    )


class FlatSync(Sync):
    """Only for managed steps: nothing sees a `backward()` of the user's."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._parameters: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        #: A buffer for each dtype, and in them each trainable parameter's gradient.
        self._buffers: list[torch.Tensor] = []
        self._gradients: list[tuple[nn.Parameter, torch.Tensor]] = []

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        super().backward(loss, last)
        if last:
            with self.timeline.span("exchange"):
                self._exchange()

    def _exchange(self) -> None:
        if not self._buffers or self._trainable != [p.requires_grad for p in self._parameters]:
            self._lay_out()
        for parameter, gradient in self._gradients:
            if parameter.grad is None:
                raise unused_parameters_error(self.models)
            parameter.grad = weigh(parameter.grad, self.share, out=gradient)
        for buffer in self._buffers:
            if work := self.group.weighted_sum(buffer, 1):
                work.wait()

    def _lay_out(self) -> None:
        self._parameters = list(nn.ModuleList(self.models).parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._buffers, self._gradients = [], []
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        for dtype in dict.fromkeys(parameter.dtype for parameter in trainable):
            alike = [parameter for parameter in trainable if parameter.dtype == dtype]
            sizes = [parameter.numel() for parameter in alike]
            self._buffers.append(alike[0].new_empty(sum(sizes)))
            for parameter, flat in zip(alike, self._buffers[-1].split(sizes), strict=True):
                # Fused optimizers take a gradient to be in its parameter's memory order.
                strides = torch.empty_like(parameter).stride()
                self._gradients.append((parameter, flat.as_strided(parameter.shape, strides)))
