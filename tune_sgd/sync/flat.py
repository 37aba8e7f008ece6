"""strategy="ddp" for a model that fits in one bucket: one sum after the backward pass.

DDP would have nothing to overlap with that pass, and its bookkeeping shows in so small a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tune_sgd.errors import SettingsError
from tune_sgd.settings import StepSettings
from tune_sgd.sync.base import Sync, unused_parameters_error
from tune_sgd.sync.packing import Packed, Packing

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


class _Bucket:
    """Parameters of one dtype, and room for their gradients."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        packing = Packing(parameters, parameters[0].dtype)
        self.spare = Packed(packing, parameters[0].new_empty(packing.length))


class FlatSync(Sync):
    """Only for managed steps: nothing sees a `backward()` of the user's."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._parameters: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        self._buckets: list[_Bucket] = []

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        super().backward(loss, last)
        if not last:
            return
        if not self._buckets or self._trainable != [p.requires_grad for p in self._parameters]:
            self._lay_out()
        with self.timeline.span("exchange"):
            for bucket in self._buckets:
                self._exchange(bucket)

    def _exchange(self, bucket: _Bucket) -> None:
        gradients = []
        for parameter in bucket.parameters:
            if (gradient := parameter.grad) is None:
                raise unused_parameters_error(self.models)
            if gradient.is_sparse:
                raise SettingsError(
                    "A gradient is sparse, which replicas can exchange only for nn.Embedding and "
                    "nn.EmbeddingBag. Use one of those modules, or sparse=False."
                )
            gradients.append(gradient)
        averages = self.group.sum_parts(gradients, self.share, bucket.spare)
        if averages is not gradients:
            for parameter, average in zip(bucket.parameters, averages, strict=True):
                parameter.grad = average

    def _lay_out(self) -> None:
        self._parameters = list(nn.ModuleList(self.models).parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._buckets = [
            _Bucket([parameter for parameter in trainable if parameter.dtype == dtype])
            for dtype in dict.fromkeys(parameter.dtype for parameter in trainable)
        ]
