"""The strategy for a user's own loop: it averages whichever gradients a backward pass produced.

DDP must know the parameters and the forward passes in advance. This strategy need not, so several
models, frozen parts and skipped branches work. In return, the exchange never overlaps the pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from tune_sgd.distributed.communicator import Communicator, batches_of_one_kind, weigh
from tune_sgd.distributed.packing import Packed, Packing
from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies.base import Strategy
from tune_sgd.utils.timeline import Timeline

_NONE, _DENSE, _SPARSE = range(3)
#: The size of DDP's buckets.
_BUCKET_BYTES = 25 << 20
Gradients = list[torch.Tensor | None]


def kinds_of(gradients: Gradients) -> bytes:
    """For each gradient: 0 if there is none, 1 if it is dense, and 2 if it is sparse."""
    return bytes([_NONE if each is None else _DENSE + each.is_sparse for each in gradients])


class AfterBackwardStrategy(Strategy):
    """Starts with no model or optimizer. The runner adds them as the loop prepares them."""

    def __init__(self, comm: Communicator, timeline: Timeline) -> None:
        super().__init__([], comm, StrategySettings(), timeline)
        #: All parameters, even frozen ones, since the loop may unfreeze them.
        self.parameters: list[torch.Tensor] = []
        #: Whether the gradients may hold a part that has not been averaged.
        self.is_unsynced = False
        self._spares: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        self._buckets = functools.lru_cache(8)(self._lay_out)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        self._intercept_step(len(self.optimizers) - 1, optimizer)

    def follow_optimizers(self) -> None:
        loose = self.loose_parameters()
        known = set(self._loose)
        self.comm.broadcast([parameter for parameter in loose if parameter not in known])
        self._loose = loose
        self.parameters = [*torch.nn.ModuleList(self.models).parameters(), *loose]
        self._buckets.cache_clear()

    def isolated(self, backward: Callable[[], None]) -> Gradients:
        """Runs a backward pass and returns its gradients, leaving each `.grad` as it was."""
        parameters = self.parameters
        earlier = [(p, p.grad) for p in parameters if p.grad is not None]
        for parameter, _ in earlier:
            parameter.grad = None
        backward()
        fresh = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        for parameter, gradient in earlier:
            parameter.grad = gradient
        return fresh

    def add_averaged(self, fresh: Gradients, share: float, kinds: Sequence[bytes]) -> None:
        """Collective. Adds the ranks' weighted sum to `.grad`. `kinds` is each one's `kinds_of`."""
        if self.is_unsynced:
            self.add_unsynced(fresh, share)
            self.sync()
            return
        for parameter, total in zip(self.parameters, self._sum(fresh, share, kinds), strict=True):
            if total is not None:
                _accumulate(parameter, total)

    def add_unsynced(self, fresh: Gradients, share: float) -> None:
        """Adds `fresh` to this rank's `.grad` only, scaled so that `sync` gives a weighted sum."""
        for parameter, gradient in zip(self.parameters, fresh, strict=True):
            if gradient is not None:
                _accumulate(parameter, weigh(gradient, share * self.comm.size, out=gradient))
        self.is_unsynced = True

    def sync(self) -> None:
        """Collective. Replaces each `.grad` by its plain mean over the ranks."""
        own: Gradients = [parameter.grad for parameter in self.parameters]
        totals = self._sum(own, 1 / self.comm.size, self.comm.gather(kinds_of(own)))
        for parameter, total in zip(self.parameters, totals, strict=True):
            parameter.grad = total
        self.is_unsynced = False

    def _sum(self, own: Gradients, share: float, kinds: Sequence[bytes]) -> Gradients:
        """Overwrites `own` with the weighted sums. A gradient that a rank lacks counts as 0."""
        wanted = kinds[0]
        totals = list(own)
        if len(set(kinds)) > 1:
            wanted = bytes(map(max, *kinds))
        for places, spare in self._buckets(wanted):
            parts = []
            for place in places:
                if (part := totals[place]) is None:
                    part = torch.zeros_like(self.parameters[place])
                    totals[place] = part
                parts.append(part)
            if spare is None:
                if work := self.comm.weighted_sum(parts[0].view(-1), share):
                    work.wait()
            elif (sums := self.comm.sum_parts(parts, share, spare)) is not parts:
                torch._foreach_copy_(parts, list(sums))
        if _SPARSE in wanted:
            for place in (place for place, kind in enumerate(wanted) if kind == _SPARSE):
                totals[place] = self._sparse_sum(own[place], share).to(
                    self.parameters[place].device
                )
        return totals

    def _sparse_sum(self, own: torch.Tensor | None, share: float) -> torch.Tensor:
        part = None if own is None else weigh(own, share, out=own).cpu()
        parts: list[torch.Tensor] = [each for each in self.comm.gather(part) if each is not None]
        return functools.reduce(_added, parts)

    def _lay_out(self, wanted: bytes) -> list[tuple[list[int], Packed | None]]:
        """Each bucket's indexes into `parameters`, and a buffer if its gradients need packing."""
        place_of = {p: n for n, p in enumerate(self.parameters) if wanted[n] == _DENSE}
        buckets: list[tuple[list[int], Packed | None]] = []
        for bucket in batches_of_one_kind([*place_of], self.comm.round_bytes or _BUCKET_BYTES):
            first = bucket[0]
            spare = None
            if len(bucket) > 1 or not first.is_contiguous():
                packing = Packing(bucket, first.dtype)
                kind = first.dtype, first.device
                if len(self._spares.get(kind, ())) < packing.length:
                    self._spares[kind] = first.new_empty(packing.length)
                spare = Packed(packing, self._spares[kind][: packing.length])
            buckets.append(([place_of[parameter] for parameter in bucket], spare))
        return buckets

    def _user_step(self, optimizer: Optimizer, step: Any, *args: Any, **kwargs: Any) -> Any:
        # The user's loop handles precision and clipping itself.
        return step(*args, **kwargs)


def _added(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    # torch adds a sparse tensor to a dense one, but not the other way round.
    return second + first if first.is_sparse else first + second


def _accumulate(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if (earlier := parameter.grad) is None:
        parameter.grad = gradient
    elif earlier.is_sparse:
        parameter.grad = _added(earlier, gradient)
    else:
        earlier.add_(gradient)
