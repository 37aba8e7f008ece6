"""Joining the ranks' rows inside a graph, so that the gradient reaches the rank that made each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tune_sgd.strategies.base import Strategy


def gather_rows(
    rows: torch.Tensor,
    lengths: Sequence[int],
    strategy: Strategy,
    is_alone: Callable[[], bool] = lambda: False,
) -> torch.Tensor:
    """Collective, and so is its backward pass. `lengths` has each rank's number of rows.

    During that pass, `strategy.share` must be what this rank's gradients will be weighted by. If
    the rank `is_alone` by then, its own gradient stands in for the mean of all.
    """
    strategy.is_coupled = True
    start = sum(lengths[: strategy.comm.rank])
    join = _Join(slice(start, start + len(rows)), sum(lengths), strategy, is_alone)
    return _Gather.apply(rows, join)  # type: ignore[no-any-return]


class _Join(NamedTuple):
    own: slice
    length: int
    strategy: Strategy
    is_alone: Callable[[], bool]

    def total(self, values: torch.Tensor, share: float) -> torch.Tensor:
        if self.is_alone():
            return values
        comm = self.strategy.comm
        comm.gather(None)  # Ranks that are out of step meet here, and FSDP serves its shards.
        return comm.total(values.to(comm.device), share).to(values.device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, join: _Join) -> torch.Tensor:
        ctx.join = join
        joined = rows.new_zeros(join.length, *rows.shape[1:])
        joined[join.own] = rows
        # A copy, since autograd forbids changing in place a view that a Function returns.
        return join.total(joined, 1).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Scatter.apply(gradient, ctx.join), None


class _Scatter(torch.autograd.Function):
    """The gradient of the ranks' weighted losses, for this rank's rows."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, join: _Join) -> torch.Tensor:
        ctx.join = join
        share = join.strategy.share
        own = join.total(gradient, share)[join.own]
        # The exchange will multiply this rank's gradients by its share again.
        return own / share if share else torch.zeros_like(own)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Gather.apply(gradient, ctx.join), None
