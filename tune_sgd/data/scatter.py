"""Reading a Ray Dataset: rank 0 reads it once, and sends each rank its rows of a global batch."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from tune_sgd.data.ray_rows import RayRows
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter, Cursor, LocalBatch, together
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.utils.seeding import derive_seed, seed_all

#: A global batch's length, whether it ends the epoch, and one rank's rows by their index in it.
_Delivery = tuple[int, bool, dict[int, Any]]


class ScatterReader:
    """Building one is collective. Without `comm`, this rank reads data of its own."""

    def __init__(self, source: Source, splitter: BatchSplitter, comm: Communicator | None) -> None:
        self.comm = comm
        self._source = source
        self._rows: RayRows = source.dataset
        self._rows.check_repeatable()
        self._splitters = splitter.virtual or [splitter]
        self._is_virtual = bool(splitter.virtual)
        self._of_ranks = comm.gather(self._splitters) if comm else [self._splitters]

    def read(
        self, seed: int, epoch: int, cursor: Cursor, alone: bool = False
    ) -> Iterator[LocalBatch]:
        """Each batch is collective, unless this rank reads `alone`."""
        read = sum(cursor.samples)
        last = False
        # `_batches` is lazy, so only the rank that reads from it starts Ray's tasks.
        with contextlib.closing(self._batches(seed, epoch, read)) as batches:
            while not last:
                total, last, rows = self._next(batches, read, None if alone else self.comm)
                if not total:
                    return
                after = Cursor((read + total,))
                parts = []
                for splitter in self._splitters:
                    places, samples = splitter.cut(total, read)
                    seed_all(derive_seed("load", seed, epoch, read, splitter.rank))
                    batch = self._source.collate([rows[n] for n in places]) if places else None
                    parts.append(LocalBatch(batch, len(places), samples, total, last, after))
                read += total
                yield together(parts) if self._is_virtual else parts[0]

    def _next(
        self, batches: Iterator[tuple[list[Any], bool]], read: int, comm: Communicator | None
    ) -> _Delivery:
        deliveries = None
        if comm is None or comm.rank == 0:
            rows, last = next(batches, ([], True))
            deliveries = [
                (len(rows), last, {n: rows[n] for s in each for n in s.cut(len(rows), read)[0]})
                for each in (self._of_ranks if comm else [self._splitters])
            ]
            if comm is None:
                return deliveries[0]
        comm.gather(None)  # `gather` notices ranks that are out of step. `scatter` would not.
        return comm.scatter(deliveries)  # type: ignore[no-any-return]

    def _batches(
        self, seed: int, epoch: int, read: int
    ) -> Generator[tuple[list[Any], bool], None, None]:
        """The global batches after `read` rows, each with whether it is the last."""
        source = self._source
        size = source.batch_size or 1
        order = derive_seed("rows", seed, epoch) if source.role == "training" else None
        rows = itertools.islice(self._rows.rows(order, source.shuffle), read, source.limit)
        least = size if source.drop_last else 1
        batch = list(itertools.islice(rows, size))
        while len(batch) >= least:
            following = list(itertools.islice(rows, size))
            yield batch, len(following) < least
            batch = following
