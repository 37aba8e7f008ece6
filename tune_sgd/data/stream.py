"""Reading a stream: every rank reads all of it, and collates only its own samples."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tune_sgd.data.batches import count_samples, fingerprint, slice_batch
from tune_sgd.data.order import epoch_order
from tune_sgd.data.pickling import PicklesByValue
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter, Cursor, LocalBatch, together
from tune_sgd.errors import warn
from tune_sgd.utils.seeding import derive_seed, get_rng_state, seed_all, set_rng_state


class _WorkerStream(PicklesByValue, IterableDataset[Any]):
    """What one loader subprocess reads. Yields its id, its count of items read, and a batch."""

    def __init__(
        self, source: Source, splitter: BatchSplitter, rank: int, seed: int, epoch: int, at: Cursor
    ) -> None:
        self._source = source
        self._splitter = splitter
        self._rank = rank
        self._seed = seed
        self._epoch = epoch
        self._cursor = at
        self.users_dataset = source.dataset
        #: The samples that are still wanted of a dataset whose items are whole batches.
        self._left = source.limit
        self._stream_seed = derive_seed("stream", seed, epoch, rank if splitter.ranks == 1 else 0)

    def __iter__(self) -> Iterator[tuple[int, int, LocalBatch] | None]:
        worker_id = self._init_worker()
        if worker_id < self._cursor.turn:
            # The loader asks its subprocesses in turn from 0. Skipping a turn resumes that order.
            yield None
        read = self._cursor.samples[worker_id]
        size = self._source.batch_size or 1
        seed_all(derive_seed(self._stream_seed, worker_id))
        items = itertools.islice(self._items(worker_id), read, self._source.limit)
        while self._left != 0 and (batch := list(itertools.islice(items, size))):
            if len(batch) < size and self._source.drop_last:
                return
            # The stream keeps its own random state, so that its order depends neither on the
            # batch size nor on what this rank draws as it collates and trains.
            stream_state = get_rng_state()
            local = self._cut(batch, worker_id, read)
            read += len(batch)
            yield worker_id, read, local
            set_rng_state(stream_state)

    def _init_worker(self) -> int:
        worker = get_worker_info()
        if worker is None:
            return 0
        # A stream may shuffle by this seed, so it must be alike on all ranks.
        object.__setattr__(worker, "seed", self._stream_seed + worker.id)
        users_function = self._source.process_options.get("worker_init_fn")
        if users_function is not None:
            users_function(worker.id)
        return worker.id

    def _items(self, worker_id: int) -> Iterator[Any]:
        dataset = self._source.dataset
        if self._source.is_iterable:
            return iter(dataset)  # type: ignore[no-any-return]
        keys = epoch_order(self._source, self._seed, self._epoch)
        return (dataset[key] for key in keys[worker_id :: len(self._cursor.samples)])

    def _cut(self, items: list[Any], worker_id: int, read: int) -> LocalBatch:
        seed_parts = (self._seed, self._epoch, worker_id, read)
        checksum = fingerprint(items[0]) if self._splitter.ranks > 1 else 0
        is_whole = self._source.is_prebatched
        whole, total = self._whole_batch(items[0], seed_parts) if is_whole else (None, len(items))

        def part_of(splitter: BatchSplitter, rank: int) -> LocalBatch:
            part, samples = splitter.cut(total, read)
            if is_whole and len(part) == total:
                batch = whole
            elif is_whole:
                batch = slice_batch(whole, part, total) if part else None
            else:
                seed_all(derive_seed("load", *seed_parts, rank))
                batch = self._source.collate(items[part.start : part.stop]) if part else None
            return LocalBatch(batch, len(part), samples, total, False, Cursor(), checksum)

        parts = [part_of(each, each.rank) for each in self._splitter.virtual]
        return together(parts) if parts else part_of(self._splitter, self._rank)

    def _whole_batch(self, item: Any, seed_parts: tuple[int, ...]) -> tuple[Any, int]:
        """Collates an item that is a whole global batch. Returns that batch and its length."""
        seed_all(derive_seed("load", *seed_parts))
        batch = self._source.collate(item)
        total = count_samples(batch)
        if self._left is not None:
            if self._left < total:
                batch = slice_batch(batch, range(self._left), total)
                total = self._left
            self._left -= total
        return batch, total


@dataclass
class StreamReader:
    """Reads an IterableDataset, or a dataset whose items are whole batches."""

    _source: Source
    _splitter: BatchSplitter
    _rank: int

    def read(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[LocalBatch]:
        # Reads one batch ahead, to mark the epoch's last batch as it is handed out.
        held = None
        for local in self._batches(seed, epoch, cursor):
            if held is not None:
                yield held
            held = local
        if held is not None:
            yield held._replace(last=True)

    def _batches(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[LocalBatch]:
        source = self._source
        workers = max(1, source.subprocesses)
        if len(cursor.samples) != workers:
            if cursor.samples:
                warn(
                    "The stream now has another number of loader subprocesses, so the "
                    "interrupted epoch starts again."
                )
            cursor = Cursor((0,) * workers)
        if hasattr(source.dataset, "set_epoch"):
            source.dataset.set_epoch(epoch)
        entries: Any = _WorkerStream(source, self._splitter, self._rank, seed, epoch, cursor)
        if source.needs_loader:
            entries = source.loader(
                entries, worker_init_fn=None, persistent_workers=False, generator=torch.Generator()
            )
        samples = list(cursor.samples)
        for worker_id, read, local in filter(None, entries):
            samples[worker_id] = read
            if local.total:
                yield local._replace(cursor=Cursor(tuple(samples), (worker_id + 1) % workers))
