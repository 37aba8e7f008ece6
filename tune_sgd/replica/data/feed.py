"""A source's pieces, with the checks and agreement that keep the ranks in step."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator

from tune_sgd.errors import SettingsError
from tune_sgd.replica.data.indexed import IndexedReader
from tune_sgd.replica.data.order import repeatable_order
from tune_sgd.replica.data.pieces import Cursor, Cutter, Piece, Reader
from tune_sgd.replica.data.source import Source
from tune_sgd.replica.data.stream import StreamReader
from tune_sgd.sync.group import Group


class Feed:
    """Building one is collective."""

    def __init__(self, source: Source, group: Group, shard: bool, seed: int, least: int) -> None:
        self.source = source
        #: Whether each rank has data of its own, instead of a part of every global batch.
        self.per_rank = not shard and group.size > 1
        self._is_stream = source.is_iterable or source.is_prebatched
        self._seed = seed
        training = source.role == "training"
        cutter = Cutter(group.rank, group.size, least, fills=training) if shard else Cutter()
        kind = StreamReader if self._is_stream else IndexedReader
        self._reader: Reader = kind(source, cutter, group.rank)
        #: The whole data, if it is plain tensors.
        self.tensors = self._reader.tensors if isinstance(self._reader, IndexedReader) else None
        self._filler: Piece | None = None
        sizes = self._compare_ranks(group)
        #: The global batch. None if the user's batch sampler or dataset decides.
        self.batch_size = sum(sizes) if self.per_rank and all(sizes) else source.batch_size

    def read(self, epoch: int, cursor: Cursor) -> Iterator[Piece]:
        return self._reader.read(self._seed, epoch, cursor)

    def restart(self) -> None:
        self._reader.restart()

    def count(self, epoch: int, cursor: Cursor) -> int | None:
        """The global batches left in the epoch, if this rank can tell."""
        return None if self.per_rank else self._reader.count(self._seed, epoch, cursor)

    def count_shares(self, most: int | None) -> int | None:
        """Of an epoch's first `most` batches, those in which this rank has a share."""
        if not isinstance(self._reader, IndexedReader):
            return None
        requests = itertools.islice(self._reader.plan(self._seed, 0, Cursor()), most)
        return sum(bool(request.piece.samples) for request in requests)

    def check_alike(self, piece: Piece | None, group: Group) -> None:
        """Collective for a stream: raises unless every rank cut `piece` from the same batch."""
        if self.per_rank or not self._is_stream:
            return
        seen = None if piece is None else (piece.total, piece.last, piece.fingerprint)
        if len(set(group.gather(seen))) > 1:
            raise SettingsError(
                f"The ranks read different samples from the {self.source.role} stream. If it "
                "splits itself by rank, set shard_data=False. Otherwise, let it draw only from "
                "the global generator of torch, NumPy or Python, which is seeded alike."
            )

    def filler(self) -> Piece:
        """A batch to repeat at weight 0 while other ranks still have data."""
        if self._filler is None:
            first = next(self.read(0, Cursor()), None)
            if first is None:
                raise self.empty_error()
            self._filler = first._replace(samples=0, last=True)
        return self._filler

    def empty_error(self) -> SettingsError:
        if self.source.drop_last:
            fix = f"With drop_last=True it needs batch_size={self.source.batch_size} samples."
        elif self._is_stream:
            fix = "An IterableDataset must start again on every call of __iter__."
        else:
            fix = "data_creator must return at least one sample."
        return SettingsError(f"The {self.source.role} data gave no batch. {fix}")

    def _compare_ranks(self, group: Group) -> list[int]:
        source = self.source
        length = order = None
        if not source.is_iterable:
            length = len(source.dataset) if hasattr(source.dataset, "__len__") else None
            order = zlib.crc32(repr(repeatable_order(source, self._seed)).encode())
        ranks = group.gather((source.batch_size, length, order))
        if not self.per_rank and len(set(ranks)) > 1:
            raise SettingsError(
                f"data_creator gave the ranks different {source.role} data (lengths "
                f"{[length for _, length, _ in ranks]}, or other sampling). Return the whole data "
                "on every rank, or set shard_data=False if it is already per rank."
            )
        return [size for size, _, _ in ranks]
