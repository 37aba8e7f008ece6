"""Laying parameters end to end and dealing them out to the ranks in shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Part(NamedTuple):
    """A stretch of one parameter, counted in the order of its memory."""

    parameter: int
    start: int
    stop: int

    def of(self, flats: Sequence[torch.Tensor]) -> torch.Tensor:
        flat = flats[self.parameter]
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


class Round(NamedTuple):
    """What one exchange moves: a shard for each rank, none longer than `width`."""

    shards: list[list[Part]]
    width: int

    def of(self, flats: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        return [[part.of(flats) for part in shard] for shard in self.shards]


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
    return [Round(shards[first : first + ranks], width) for first in range(0, len(shards), ranks)]


def flattened(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` in the memory order of `like`: a view if it has that order, as a parameter does."""
    if like.is_contiguous():
        return tensor.reshape(-1)
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True)).reshape(-1)
