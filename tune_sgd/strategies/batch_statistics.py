"""Giving BatchNorm the statistics of the whole batch, on any device.

For a step, this stands in for `functional.batch_norm`. So the modules stay as they are, for copies
and checkpoints, and a subclass with its own `forward` is covered too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from tune_sgd.errors import warn
from tune_sgd.strategies.base import Strategy
from tune_sgd.strategies.differentiable import gather_rows
from tune_sgd.utils import rehearsal

#: By default, parts of fewer samples than this share their statistics.
SMALL_PART = 16
_PARTED = (
    "The ranks call different BatchNorm layers, as when each skips blocks at random. In such a "
    "step the statistics are not those of the whole batch."
)


class BatchStatistics:
    """Call `begin` and `end` around each step, on every rank."""

    def __init__(self, strategy: Strategy, gather: Callable[[Any], list[Any]]) -> None:
        """`gather` gives None for a rank that is not in a layer, as those in `wait` are not."""
        #: The setting `sync_batch_norm`.
        self.wanted = strategy.settings.sync_batch_norm
        self._strategy = strategy
        self._gather = gather
        #: torch's function, while this one stands in for it.
        self._original: Callable[..., torch.Tensor] | None = None
        self._is_padding = False
        self._layers: dict[int, int] = {}

    @property
    def is_on(self) -> bool:
        return self._original is not None

    def begin(self, total: int | None, is_padding: bool = False) -> None:
        """`total` is the number of samples in the whole batch, if that is known."""
        self.end()
        strategy = self._strategy
        strategy.has_parted = False
        if strategy.comm.size == 1 or not strategy.buffers.has_batch_norm:
            return
        if rehearsal.removes_chance():
            return  # There BatchNorm mixes no samples.
        is_small = total is not None and total < SMALL_PART * strategy.comm.size
        if not (is_small if self.wanted is None else self.wanted):
            return
        self._is_padding = is_padding
        self._layers = {
            id(layer.running_mean): number
            for number, layer in enumerate(nn.ModuleList(strategy.models).modules())
            if isinstance(layer, _BatchNorm)
        }
        self._original = functional.batch_norm
        functional.batch_norm = torch.compiler.disable(self._batch_norm)

    def wait(self) -> None:
        """Collective. Before an exchange: releases a rank that has called more layers."""
        while self.is_on and any(self._gather(None)):
            self._strategy.has_parted = True

    def end(self) -> None:
        if self._original is not None:
            functional.batch_norm = self._original
            self._original = None

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        assert self._original is not None
        counts = self._counts(input, running_mean) if training else []
        if sum(counts) < 2:
            if training and not counts and torch.is_grad_enabled():
                warn(_PARTED)
            arguments = running_mean, running_var, weight, bias, training, momentum, eps
            return self._original(input, *arguments)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance = self._statistics(values, counts)
        unbiased = variance * (sum(counts) / (sum(counts) - 1))
        for running, now in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.data.lerp_(now.detach().to(running.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = -1, *[1] * (input.ndim - 2)
        return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(input.dtype)

    def _counts(self, inputs: torch.Tensor, running_mean: torch.Tensor | None) -> list[int]:
        """Collective. Each rank's values for a channel. Empty unless all are in this layer."""
        if self._strategy.has_parted:
            return []
        has_graph = torch.is_grad_enabled() and inputs.requires_grad
        place = self._layers.get(id(running_mean)), inputs.shape[1], has_graph
        count = 0 if self._is_padding else inputs.numel() // inputs.shape[1]
        ranks = self._gather((place, count))
        if all(rank and rank[0] == place for rank in ranks):
            return [count for _, count in ranks]
        self._strategy.has_parted = True
        return []

    def _is_alone(self) -> bool:
        """Once the ranks have parted, their backward passes may not reach the same layers."""
        if self._strategy.has_parted:
            warn(_PARTED)
        return self._strategy.has_parted

    def _statistics(self, values: torch.Tensor, counts: list[int]) -> tuple[torch.Tensor, ...]:
        """The mean and the biased variance of each channel, over all ranks."""
        own = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        lengths = [min(count, 1) for count in counts]
        rows = torch.stack(own)[None][: lengths[self._strategy.comm.rank]]
        variances, means = gather_rows(rows, lengths, self._strategy, self._is_alone).unbind(1)
        fractions = [count / sum(counts) for count in counts if count]
        weights = torch.tensor(fractions, dtype=values.dtype, device="cpu")[:, None]
        weights = weights.to(values.device, non_blocking=True)
        mean = (weights * means).sum(0)
        return mean, (weights * (variances + (means - mean).square())).sum(0)
