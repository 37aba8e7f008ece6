"""Splitting the concatenated parameters into shards, and exchanging those among the ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.packing import Packed, Packing


class ShardPart(NamedTuple):
    """A range of one parameter's elements, in memory order. `parameter` is its index."""

    parameter: int
    start: int
    stop: int

    def of(self, flats: Sequence[torch.Tensor]) -> torch.Tensor:
        flat = flats[self.parameter]
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


#: What one exchange moves: a shard for each rank, none longer than the first.
Round = list[list[ShardPart]]


class Exchange:
    """The buffers with which one rank exchanges a `Round`. They are laid out once for all steps."""

    def __init__(self, round_: Round, dtype: torch.dtype, comm: Communicator) -> None:
        self._round = round_
        self._packings = [
            Packing([torch.empty(part.stop - part.start, device="meta") for part in shard], dtype)
            for shard in round_
        ]
        flat = torch.zeros(self._packings[0].length, dtype=dtype, device=comm.device)
        self._sums = Packed(self._packings[comm.rank], flat)
        #: Where `average` leaves the gradient of each part that this rank serves.
        self.averages = dict(zip(round_[comm.rank], self._sums.parts, strict=True))

    def point_at(self, weights: Sequence[torch.Tensor]) -> None:
        """Takes the flat views of the parameters that `publish` reads and fills."""
        self._weights = [[part.of(weights) for part in shard] for shard in self._round]

    def average(self, gradients: Sequence[torch.Tensor], share: float, comm: Communicator) -> None:
        shards = [[part.of(gradients) for part in shard] for shard in self._round]
        comm.reduce_scatter(shards, self._packings, share, self._sums)

    def publish(self, comm: Communicator) -> None:
        comm.all_gather(self._weights, self._packings)


def split_into_rounds(sizes: dict[int, int], ranks: int, most: int) -> list[Round]:
    """Cuts parameters of these `sizes`, by index, into even shards of at most `most` elements."""
    total = sum(sizes.values())
    if not total:
        return []
    width = math.ceil(total / (ranks * math.ceil(total / (ranks * most))))
    shards: list[list[ShardPart]] = [[] for _ in range(ranks * math.ceil(total / (ranks * width)))]
    offset = 0
    for parameter, size in sizes.items():
        start = 0
        while start < size:
            shard, used = divmod(offset + start, width)
            stop = min(size, start + width - used)
            shards[shard].append(ShardPart(parameter, start, stop))
            start = stop
        offset += size
    return [shards[first : first + ranks] for first in range(0, len(shards), ranks)]


def flattened(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Flattens `tensor` in the memory order of `like`. Gives a view if it has that order too."""
    if like.is_contiguous():
        return tensor.flatten()
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True)).reshape(-1)
