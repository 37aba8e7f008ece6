"""strategy="ddp" for a model that fits in one bucket: one sum after the backward pass.

With one bucket DDP has nothing to overlap, and its bookkeeping measurably slows so small a step.
"""

from collections.abc import Sequence

import torch
from torch import nn

from tune_sgd.distributed.communicator import batches_of_one_kind
from tune_sgd.distributed.packing import Packed, Packing
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies.base import Strategy, unused_parameters_error

#: The size of DDP's first bucket.
_MOST_BYTES = 1 << 20


def fits_one_bucket(models: Sequence[nn.Module], settings: StrategySettings) -> bool:
    together = nn.ModuleList(models)
    size = sum(parameter.nbytes for parameter in together.parameters())
    fits = size <= min(_MOST_BYTES, settings.grad_shard_bytes or _MOST_BYTES)
    is_sparse = any(getattr(module, "sparse", False) is True for module in together.modules())
    return fits and not is_sparse and not settings.find_unused_parameters


class FlatAllReduceStrategy(Strategy):
    """Sums all gradients at once. It sets no hooks, so it cannot serve the user's `backward()`."""

    def set_up_models(self) -> None:
        super().set_up_models()
        self._buckets: list[tuple[list[torch.Tensor], Packed]] = []

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        super().backward(loss, last)
        if not last:
            return
        if not self._buckets or self._trainable != [p.requires_grad for p in self._parameters]:
            self._lay_out()
        with self.timeline.span("exchange"):
            for parameters, spare in self._buckets:
                self._exchange(parameters, spare)

    def _exchange(self, parameters: list[torch.Tensor], spare: Packed) -> None:
        gradients = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                raise unused_parameters_error(self.models)
            if gradient.is_sparse:
                raise SettingsError(
                    "A gradient is sparse, which replicas can exchange only for nn.Embedding and "
                    "nn.EmbeddingBag. Use one of those modules, or sparse=False."
                )
            gradients.append(gradient)
        averages = self.comm.sum_parts(gradients, self.share, spare)
        if averages is not gradients:
            for parameter, average in zip(parameters, averages, strict=True):
                parameter.grad = average

    def _lay_out(self) -> None:
        """Makes a bucket for each dtype: its trainable parameters, and room for their gradients."""
        self._parameters = list(nn.ModuleList(self.models).parameters())
        self._trainable: list[bool] = [parameter.requires_grad for parameter in self._parameters]
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._buckets = []
        for alike in batches_of_one_kind(trainable, _MOST_BYTES):
            packing = Packing(alike, alike[0].dtype)
            self._buckets.append((alike, Packed(packing, alike[0].new_empty(packing.length))))
