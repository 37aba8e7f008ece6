"""Reading a stream: every rank reads all of it, and collates only its own samples."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tune_sgd.replica.batches import count_samples, fingerprint, slice_batch
from tune_sgd.replica.data.order import epoch_order
from tune_sgd.replica.data.pieces import Cursor, Cutter, Piece
from tune_sgd.replica.data.source import Source
from tune_sgd.seeding import derive_seed, get_rng_state, seed_all, set_rng_state


class _Lanes(IterableDataset[Any]):
    """Yields `(lane, items read, piece)`. A lane is what one loader subprocess reads."""

    def __init__(
        self, source: Source, cutter: Cutter, rank: int, seed: int, epoch: int, cursor: Cursor
    ) -> None:
        self._source = source
        self._cutter = cutter
        self._rank = rank
        self._seed = seed
        self._epoch = epoch
        self._cursor = cursor
        self.users_dataset = source.dataset
        self._stream_seed = derive_seed("stream", seed, epoch, rank if cutter.ranks == 1 else 0)

    def __iter__(self) -> Iterator[tuple[int, int, Piece] | None]:
        lane = self._enter_lane()
        if lane < self._cursor.turn:
            # The loader asks its subprocesses in turn, from the first. Passing keeps the order.
            yield None
        read = self._cursor.samples[lane]
        size = self._source.batch_size or 1
        seed_all(derive_seed(self._stream_seed, lane))
        items = itertools.islice(self._items(lane), read, None)
        while batch := list(itertools.islice(items, size)):
            if len(batch) < size and self._source.drop_last:
                return
            # The stream keeps generators of its own, so that its order depends neither on the
            # batch size nor on what this rank draws as it collates and trains.
            stream_state = get_rng_state()
            piece = self._cut(batch, lane, read)
            read += len(batch)
            yield lane, read, piece
            set_rng_state(stream_state)

    def _enter_lane(self) -> int:
        worker = get_worker_info()
        if worker is None:
            return 0
        # A stream may shuffle by this seed, so it must be alike on all ranks.
        object.__setattr__(worker, "seed", self._stream_seed + worker.id)
        if (users_function := self._source.process_options.get("worker_init_fn")) is not None:
            users_function(worker.id)
        return worker.id

    def _items(self, lane: int) -> Iterator[Any]:
        dataset = self._source.dataset
        if self._source.is_iterable:
            return iter(dataset)  # type: ignore[no-any-return]
        keys = epoch_order(self._source, self._seed, self._epoch)
        return (dataset[key] for key in keys[lane :: len(self._cursor.samples)])

    def _cut(self, items: list[Any], lane: int, read: int) -> Piece:
        seed_parts = (self._seed, self._epoch, lane, read)
        checksum = fingerprint(items[0]) if self._cutter.ranks > 1 else 0
        if self._source.is_prebatched:
            seed_all(derive_seed("load", *seed_parts))
            batch = self._source.collate(items[0])
            total = count_samples(batch)
            part, samples = self._cutter.cut(total, read)
            if len(part) < total:
                batch = slice_batch(batch, part, total) if part else None
        else:
            seed_all(derive_seed("load", *seed_parts, self._rank))
            total = len(items)
            part, samples = self._cutter.cut(total, read)
            batch = self._source.collate(items[part.start : part.stop]) if part else None
        return Piece(batch, len(part), samples, total, False, Cursor(), checksum)


class StreamReader:
    def __init__(self, source: Source, cutter: Cutter, rank: int) -> None:
        self._source = source
        self._cutter = cutter
        self._rank = rank

    def restart(self) -> None:
        pass

    def count(self, seed: int, epoch: int, cursor: Cursor) -> None:
        return None

    def read(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[Piece]:
        # One piece ahead, so that the epoch is known to end as soon as its last batch is done.
        held = None
        for piece in self._pieces(seed, epoch, cursor):
            if held is not None:
                yield held
            held = piece
        if held is not None:
            yield held._replace(last=True)

    def _pieces(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[Piece]:
        source = self._source
        lanes = max(1, source.subprocesses)
        if len(cursor.samples) != lanes:
            if cursor.samples:
                warnings.warn(
                    "The stream now has another number of loader subprocesses, so the "
                    "interrupted epoch starts again.",
                    stacklevel=1,
                )
            cursor = Cursor((0,) * lanes)
        if hasattr(source.dataset, "set_epoch"):
            source.dataset.set_epoch(epoch)
        entries: Any = _Lanes(source, self._cutter, self._rank, seed, epoch, cursor)
        if source.needs_loader:
            entries = source.loader(
                entries, worker_init_fn=None, persistent_workers=False, generator=torch.Generator()
            )
        samples = list(cursor.samples)
        for lane, read, piece in filter(None, entries):
            samples[lane] = read
            if piece.total:
                yield piece._replace(cursor=Cursor(tuple(samples), (lane + 1) % lanes))
