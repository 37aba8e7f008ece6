"""Reading a dataset that is indexed by key: each rank loads only its own samples."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from tune_sgd.data.batches import to_device
from tune_sgd.data.order import epoch_order
from tune_sgd.data.pickling import PicklesByValue
from tune_sgd.data.rehearsed import load_alike
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter, Cursor, LocalBatch, together
from tune_sgd.utils import rehearsal
from tune_sgd.utils.seeding import derive_seed, seed_all


class _Request(NamedTuple):
    """What to load for one local batch. `local` describes that batch, and has no data yet."""

    keys: Sequence[Any]
    seed_parts: tuple[int, ...]
    local: LocalBatch
    #: Under `virtual_workers`, each virtual rank's request.
    parts: Sequence["_Request"] = ()


class _Fetcher(PicklesByValue, Dataset[LocalBatch]):
    """Seeds the generators and loads a request's batch, in the replica or a loader subprocess."""

    def __init__(self, source: Source) -> None:
        self.users_dataset = source.dataset
        self._collate = source.collate
        self._in_loader = source.needs_loader
        plain = _plain_tensors(source.dataset) if source.collate is default_collate else None
        self.tensors = plain[0] if plain else None
        self._rows = plain[1] if plain else None

    def own_keys(self, keys: Sequence[Any]) -> Any:
        """Converts an epoch's keys for requests. For plain tensors they become an array of rows."""
        if self._rows is None or not keys:
            return keys
        rows = self._rows[np.asarray(keys)]
        # A loader's subprocess would be sent the whole tensor with each slice.
        return rows if self._in_loader else torch.from_numpy(rows)

    def __getitem__(self, request: _Request) -> LocalBatch:
        if request.parts:
            return LocalBatch([self[part] for part in request.parts], *request.local[1:])
        return LocalBatch(self._load(request) if request.local.size else None, *request.local[1:])

    def _load(self, request: _Request) -> Any:
        if self.tensors is not None:
            rows: Any = torch.from_numpy(request.keys) if self._in_loader else request.keys
            return [
                tensor.index_select(0, rows if tensor.is_cpu else to_device(rows, tensor.device))
                for tensor in self.tensors
            ]
        if rehearsal.running is not None and rehearsal.running.plan.is_compared:
            samples = load_alike(self.users_dataset, request.keys, rehearsal.running.plan)
            return self._collate(samples)
        seed_all(derive_seed("load", *request.seed_parts))
        if getattr(self.users_dataset, "__getitems__", None):
            return self._collate(self.users_dataset.__getitems__(list(request.keys)))
        return self._collate([self.users_dataset[key] for key in request.keys])


class _Requests:
    """A sampler that can be refilled, so that one DataLoader serves every epoch."""

    pending: Iterator[_Request] = iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.pending


class IndexedReader:
    """Plans each epoch's batches from its order of keys, and loads this rank's part of each."""

    def __init__(self, source: Source, splitter: BatchSplitter, rank: int) -> None:
        self._source = source
        self._splitter = splitter
        self._rank = rank
        self._fetcher = _Fetcher(source)
        self.tensors = self._fetcher.tensors
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._epoch: tuple[tuple[int, int], Sequence[Any], list[int] | None] | None = None

    def read(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[LocalBatch]:
        requests = self.plan(seed, epoch, cursor)
        if not self._source.needs_loader:
            return map(self._fetcher.__getitem__, _in_bursts(requests))
        if self._loader is None:
            self._loader = self._source.loader(self._fetcher, sampler=self._requests)
        self._requests.pending = requests
        return iter(self._loader)

    def restart(self) -> None:
        self._loader = None

    def count(self, seed: int, epoch: int, cursor: Cursor) -> int:
        return len(self._bounds(seed, epoch, cursor)[1]) - 1

    def plan(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[_Request]:
        keys, bounds = self._bounds(seed, epoch, cursor)

        def request(start: int, stop: int, splitter: BatchSplitter, rank: int) -> _Request:
            part, samples = splitter.cut(stop - start, start)
            last = stop == bounds[-1]
            local = LocalBatch(None, len(part), samples, stop - start, last, Cursor((stop,)))
            own = keys[start + part.start : start + part.stop]
            return _Request(own, (seed, epoch, start, rank), local)

        for start, stop in itertools.pairwise(bounds):
            if self._splitter.virtual:
                parts = [request(start, stop, each, each.rank) for each in self._splitter.virtual]
                yield _Request((), (), together([part.local for part in parts]), parts)
            else:
                yield request(start, stop, self._splitter, self._rank)

    def _bounds(self, seed: int, epoch: int, cursor: Cursor) -> tuple[Sequence[Any], list[int]]:
        """The epoch's keys, and the offsets that bound each batch from `cursor` on."""
        if self._epoch is None or self._epoch[0] != (seed, epoch):
            order = epoch_order(self._source, seed, epoch)
            ends = None
            if self._source.batch_sampler is not None:
                ends = list(itertools.accumulate(len(batch) for batch in order if len(batch)))
                order = list(itertools.chain.from_iterable(order))
            limit = self._source.limit
            if limit is not None and limit < len(order):
                order = order[:limit]
                ends = ends and [*(end for end in ends if end < limit), limit]
            self._epoch = (seed, epoch), self._fetcher.own_keys(order), ends
        _, keys, ends = self._epoch
        start = sum(cursor.samples)
        if ends is not None:
            return keys, [start, *ends[bisect.bisect_right(ends, start) :]]
        size = self._source.batch_size
        assert size is not None
        bounds = [start, *range(start + size, len(keys) + 1, size)]
        if bounds[-1] < len(keys) and not self._source.drop_last:
            bounds.append(len(keys))
        return keys, bounds


def _in_bursts(requests: Iterator[_Request]) -> Iterator[_Request]:
    """Plans 64 batches at once. Between steps the CPU's caches are cold, and planning is slow."""
    return itertools.chain.from_iterable(iter(lambda: list(itertools.islice(requests, 64)), []))


def _plain_tensors(dataset: Any) -> tuple[Sequence[torch.Tensor], np.ndarray] | None:
    """The tensors behind a TensorDataset, or Subsets of one, and the row of each of its samples."""
    kind = type(dataset)
    if kind.__getitem__ is TensorDataset.__getitem__ and not hasattr(dataset, "__getitems__"):
        return dataset.tensors, np.arange(len(dataset.tensors[0]))
    if kind is Subset and (inner := _plain_tensors(dataset.dataset)) is not None:
        return inner[0], inner[1][np.asarray(dataset.indices, dtype=np.int64)]
    return None
