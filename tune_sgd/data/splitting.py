"""How a global batch is cut among the ranks, and what one rank gets of it."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple


class Cursor(NamedTuple):
    """How far an epoch has been read. It counts samples, so the batch size may change."""

    #: A stream has one count for each loader subprocess. Empty at the start of an epoch.
    samples: tuple[int, ...] = ()
    #: The subprocess whose batch comes next.
    turn: int = 0


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    #: None if the rank has no share and needs no padding batch. Under `virtual_workers`, a list
    #: with the `LocalBatch` of each virtual rank that this replica runs.
    batch: Any
    #: The samples in `batch`.
    size: int
    #: The samples that count: 0 for a padding batch, which only keeps the rank in lockstep.
    samples: int
    #: The samples in the whole batch that this was cut from.
    total: int
    #: Whether this batch ends the epoch.
    last: bool
    #: The position in the epoch after this batch.
    cursor: Cursor
    #: A checksum of a stream's first sample in this batch, which all ranks must agree on.
    fingerprint: int = 0


def together(parts: list[LocalBatch]) -> LocalBatch:
    """Bundles the parts of a replica's virtual ranks into one `LocalBatch`."""
    size = sum(part.size for part in parts)
    samples = sum(part.samples for part in parts)
    return LocalBatch(parts, size, samples, *parts[0][3:])


@functools.lru_cache(64)
def even_parts(total: int, parts: int) -> tuple[range, ...]:
    """`range(total)` in consecutive parts whose lengths differ by 1 at most, the longer first."""
    length, longer = divmod(total, parts)
    bounds = [part * length + min(part, longer) for part in range(parts + 1)]
    return tuple(range(bounds[part], bounds[part + 1]) for part in range(parts))


@dataclass(frozen=True)
class BatchSplitter:
    """Says which samples of a global batch belong to one rank."""

    rank: int = 0
    ranks: int = 1
    #: The smallest share worth giving out. BatchNorm cannot train on one sample.
    least: int = 1
    #: Whether a rank with no share gets a padding batch, as training needs, or nothing.
    pads: bool = True
    #: In validation, tiny batches rotate among the ranks: torchmetrics fails on an idle rank.
    rotates: bool = False
    #: Under `virtual_workers`, the ranks that this replica runs. `ranks` counts virtual ones then.
    virtual_ranks: range = range(0)

    @functools.cached_property
    def virtual(self) -> list["BatchSplitter"]:
        """A splitter for each of the `virtual_ranks`."""
        manner = self.ranks, self.least, self.pads, self.rotates
        return [BatchSplitter(rank, *manner) for rank in self.virtual_ranks]

    def cut(self, total: int, offset: int = 0) -> tuple[range, int]:
        """The samples that this rank loads from a batch of `total`, and how many of them count.

        `offset` is the number of samples before the batch.
        """
        parts = even_parts(total, max(1, min(self.ranks, total // self.least)))
        rotates = self.rotates and total < self.ranks
        place = (self.rank - offset) % self.ranks if rotates else self.rank
        if place < len(parts):
            return parts[place], len(parts[place])
        return parts[0] if self.pads else range(0), 0
