"""Laying parameters end to end and dealing them out to the ranks in shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tune_sgd.sync.group import Group
from tune_sgd.sync.packing import Packed, Packing


class Part(NamedTuple):
    """A stretch of one parameter, counted in the order of its memory."""

    parameter: int
    start: int
    stop: int

    def of(self, flats: Sequence[torch.Tensor]) -> torch.Tensor:
        flat = flats[self.parameter]
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


class Round(NamedTuple):
    """What one exchange moves: a shard for each rank, none longer than the first."""

    shards: list[list[Part]]

    def of(self, flats: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        return [[part.of(flats) for part in shard] for shard in self.shards]


class Exchange:
    """One rank's side of a round, worked out once for all steps."""

    def __init__(self, round_: Round, dtype: torch.dtype, group: Group) -> None:
        self._round = round_
        self._packings = [
            Packing([torch.empty(part.stop - part.start, device="meta") for part in shard], dtype)
            for shard in round_.shards
        ]
        flat = torch.zeros(self._packings[0].length, dtype=dtype, device=group.device)
        self._sums = Packed(self._packings[group.rank], flat)
        #: Where `average` leaves the gradient of each part that this rank serves.
        self.averages = dict(zip(round_.shards[group.rank], self._sums.parts, strict=True))

    def point_at(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = self._round.of(weights)

    def average(self, gradients: Sequence[torch.Tensor], share: float, group: Group) -> None:
        group.reduce_scatter(self._round.of(gradients), self._packings, share, self._sums)

    def publish(self, group: Group) -> None:
        group.all_gather(self._weights, self._packings)


def deal(sizes: dict[int, int], ranks: int, most: int) -> list[Round]:
    """Shards of at most `most` elements, even among the ranks. `sizes` is by parameter."""
    total = sum(sizes.values())
    if not total:
        return []
    width = math.ceil(total / (ranks * math.ceil(total / (ranks * most))))
    shards: list[list[Part]] = [[] for _ in range(ranks * math.ceil(total / (ranks * width)))]
    offset = 0
    for parameter, size in sizes.items():
        start = 0
        while start < size:
            shard, used = divmod(offset + start, width)
            stop = min(size, start + width - used)
            shards[shard].append(Part(parameter, start, stop))
            start = stop
        offset += size
    return [Round(shards[first : first + ranks]) for first in range(0, len(shards), ranks)]


def flattened(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` in the memory order of `like`: a view if it has that order, as a parameter does."""
    if like.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True)).reshape(-1)
