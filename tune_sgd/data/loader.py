"""`ShardedLoader`: this rank's part of each global batch, checked against the other ranks'."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import RandomSampler, TensorDataset

from tune_sgd.data.creation import Data
from tune_sgd.data.datasets import is_data
from tune_sgd.data.fingerprints import SEED_THE_SPLIT, Fingerprint, difference, fingerprint_of
from tune_sgd.data.indexed import IndexedReader
from tune_sgd.data.order import repeatable_order
from tune_sgd.data.ray_rows import RayRows
from tune_sgd.data.rehearsed import announced, cut_short
from tune_sgd.data.scatter import ScatterReader
from tune_sgd.data.source import Source, describe
from tune_sgd.data.splitting import BatchSplitter, Cursor, LocalBatch, even_parts
from tune_sgd.data.stream import StreamReader
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import DataSettings
from tune_sgd.utils import rehearsal
from tune_sgd.utils.seeding import isolated_rng


class ShardedLoader:
    """Reads a `Source` with the reader that suits it. Building one is collective.

    With `shard` off, each rank has data of its own. `least` is the smallest local batch to give.
    """

    def __init__(
        self,
        source: Source,
        comm: Communicator,
        shard: bool,
        seed: int,
        least: int,
        splitter: BatchSplitter | None = None,
        virtual_workers: int | None = None,
    ) -> None:
        if rehearsal.running is not None:
            source = cut_short(source, rehearsal.running.plan, seed)
            rehearsal.running.has_data_per_rank |= not shard and comm.size > 1
        self.source = source
        #: Whether each rank has data of its own, instead of a part of every global batch.
        self.per_rank = not shard and comm.size > 1
        self._is_stream = source.is_iterable or source.is_prebatched
        self._seed = seed
        if splitter is None and shard:
            pads = source.role == "training"
            rotates = source.role in ("validation", "test")
            splitter = BatchSplitter(comm.rank, comm.size, least, pads, rotates)
        splitter = splitter or BatchSplitter()
        if virtual_workers:
            own = even_parts(virtual_workers, comm.size)[comm.rank]
            splitter = dataclasses.replace(splitter, ranks=virtual_workers, virtual_ranks=own)
        #: Empty without `virtual_workers`.
        self.virtual_ranks = splitter.virtual_ranks
        self._rank = comm.rank
        self._splitter = splitter
        kind = StreamReader if self._is_stream else IndexedReader
        #: Set for a Ray Dataset, whose batches are collective.
        self.scatter: ScatterReader | None = None
        if isinstance(source.dataset, RayRows):
            self.scatter = ScatterReader(source, splitter, comm if shard else None)
        self._reader = self.scatter or kind(source, splitter, comm.rank)
        self._indexed = self._reader if isinstance(self._reader, IndexedReader) else None
        #: The whole data, if it is plain tensors.
        self.tensors = self._indexed and self._indexed.tensors
        self._padding: LocalBatch | None = None
        self._epoch: Iterator[LocalBatch] | None = None
        sizes = self._compare_ranks(comm)
        #: The global batch. None if the user's batch sampler or dataset decides.
        self.batch_size = sum(sizes) if self.per_rank and all(sizes) else source.batch_size

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.source)

    def read(self, epoch: int, cursor: Cursor) -> Iterator[LocalBatch]:
        read = functools.partial(self._reader.read, self._seed, epoch, cursor)
        if rehearsal.running is None:
            return read()
        return announced(read, self.source, self._splitter, rehearsal.running)

    def next_batch(self, epoch: int, cursor: Cursor) -> LocalBatch | None:
        """The next batch, or None at the epoch's end. The epoch stays open until `close_epoch`."""
        if self._epoch is None:
            self._epoch = self.read(epoch, cursor)
        return next(self._epoch, None)

    def parts_of(self, local: LocalBatch) -> list[tuple[int, LocalBatch]]:
        """The ranks that this replica runs, real or virtual, each with its part of a batch."""
        if self.virtual_ranks:
            return list(zip(self.virtual_ranks, local.batch, strict=True))
        return [(self._rank, local)]

    def close_epoch(self) -> None:
        self._epoch = None

    def stop_subprocesses(self) -> None:
        """Ends the loader subprocesses. They start again when the next batch is asked for."""
        self._epoch = None
        if self._indexed:
            self._indexed.restart()

    def attach(self, comm: Communicator) -> None:
        """Switches to a new process group of the same ranks."""
        if self.scatter and self.scatter.comm:
            self.scatter.comm = comm

    def check_growth(self, most: int | None, workers: int) -> None:
        """Refuses `max_workers`, given as `most`, if this data needs the idle CPUs itself."""
        if self.scatter and self.source.dataset.is_lazy and (most or 0) > workers:
            raise SettingsError(
                "max_workers would borrow the idle CPUs that a Ray Dataset's tasks run on. Leave "
                "it out, or call materialize() on the dataset before the sweep."
            )

    def count(self, epoch: int, cursor: Cursor) -> int | None:
        """The global batches left in the epoch, if this rank can tell."""
        indexed = None if self.per_rank else self._indexed
        return indexed.count(self._seed, epoch, cursor) if indexed else None

    def count_shares(self, most: int | None) -> int | None:
        """How many non-empty parts this replica gets of an epoch's first `most` batches."""
        shares = self.shares(most)
        if shares is None:
            return None
        return sum(bool(part.samples) for local in shares for _, part in self.parts_of(local))

    def shares(self, most: int | None = None) -> list[LocalBatch] | None:
        """This rank's parts of an epoch's first batches, without their data. None for a stream."""
        if self._indexed is None:
            return None
        requests = itertools.islice(self._indexed.plan(self._seed, 0, Cursor()), most)
        return [request.local for request in requests]

    def check_alike(self, local: LocalBatch | None, comm: Communicator) -> None:
        """Collective for a stream: raises unless every rank cut `local` from the same batch."""
        if self.per_rank or self.scatter or not self._is_stream:
            return
        seen = None if local is None else (local.total, local.last, local.fingerprint)
        if len(set(comm.gather(seen))) > 1:
            raise SettingsError(
                f"The ranks read different samples from the {self.source.role} stream. If it "
                "splits itself by rank, set shard_data=False. Otherwise, let it draw only from "
                "the global generator of torch, NumPy or Python, which is seeded alike."
            )

    def padding_batch(self) -> LocalBatch:
        """A batch to repeat at weight 0 while other ranks still have data."""
        if self._padding is None:
            alone = self.scatter and self.scatter.read(self._seed, 0, Cursor(), alone=True)
            first = next(alone or self.read(0, Cursor()), None)
            if first is None:
                raise self.empty_error()
            self._padding = first._replace(samples=0, last=True)
        return self._padding

    def example_batch(self) -> Any:
        """The first batch. This closes an open epoch, which later resumes from its cursor."""
        if self._padding is None:
            self.stop_subprocesses()
        with isolated_rng():
            return self.parts_of(self.padding_batch())[0][1].batch

    def empty_error(self) -> SettingsError:
        if self.source.drop_last:
            fix = f"With drop_last=True it needs batch_size={self.source.batch_size} samples."
        elif self._is_stream and not self.scatter:
            fix = "An IterableDataset must start again on every call of __iter__."
        else:
            fix = "It must have at least one sample."
        return SettingsError(f"The {self.source.role} data gave no batch. {fix}")

    def _compare_ranks(self, comm: Communicator) -> list[int]:
        """Raises if the ranks should have the same data but differ. Returns their batch sizes."""
        source = self.source
        length = None
        order = None
        if not source.is_iterable:
            length = len(source.dataset) if hasattr(source.dataset, "__len__") else None
            order = zlib.crc32(repr(repeatable_order(source, self._seed)).encode())
        ranks = comm.gather((source.batch_size, length, order))
        if not self.per_rank and len(set(ranks)) > 1:
            raise SettingsError(
                f"The ranks have different {source.role} data (lengths "
                f"{[length for _, length, _ in ranks]}, or other sampling). Load the whole data "
                "on every rank, or set shard_data=False if it is already per rank."
            )
        if not self.per_rank and comm.size > 1:
            self._compare_samples(comm)
        return [size for size, _, _ in ranks]

    def _compare_samples(self, comm: Communicator) -> None:
        first, *others = comm.gather(self.fingerprint)
        for name in filter(None, (difference(first, other) for other in others)):
            raise SettingsError(
                f"The ranks have different {self.source.role} data, in `{name}`. {SEED_THE_SPLIT} "
                "If the data is meant to be per rank, set shard_data=False."
            )


def loader_for(
    data: Any,
    role: str,
    settings: DataSettings,
    options: Mapping[str, Any],
    comm: Communicator,
    virtual_workers: int | None = None,
) -> ShardedLoader:
    """Collective. A loader of "test" or "prediction" data, which reads every sample, in order."""
    data = TensorDataset(data) if isinstance(data, torch.Tensor) else data
    if not is_data(data) or isinstance(data, tuple):
        raise SettingsError(
            f"The {role} data is a {type(data).__name__}. Give a Dataset, an IterableDataset or a "
            "DataLoader, or for predict a tensor. Wrap inputs and targets in a TensorDataset."
        )
    whole = dataclasses.replace(settings, shard_data=True, validation_samples=None)
    source = describe(data, role, whole, options, comm.rank, comm.size)
    sampler = source.sampler
    if type(sampler) is RandomSampler and not sampler.replacement:
        sampler = None
    process_options = dict(source.process_options)
    if source.subprocesses and (source.is_iterable or source.is_prebatched):
        process_options["num_workers"] = 1  # Several would interleave a stream.
    source = dataclasses.replace(
        source, sampler=sampler, drop_last=False, process_options=process_options
    )
    return ShardedLoader(source, comm, True, settings.data_seed, 1, None, virtual_workers)


def make_loaders(
    data: Data,
    settings: DataSettings,
    options: Mapping[str, Any],
    comm: Communicator,
    seed: int,
    least: int,
    virtual_workers: int | None = None,
) -> tuple[ShardedLoader, ShardedLoader | None]:
    """Collective. The training and validation loaders. `least` applies to training only."""
    source = describe(data.train, "training", settings, options, comm.rank, comm.size)
    shard = settings.shard_data
    train = ShardedLoader(source, comm, shard, seed, least, None, virtual_workers)
    if data.validation is None:
        return train, None
    settings = dataclasses.replace(settings, batch_size=train.batch_size)
    source = describe(data.validation, "validation", settings, options, comm.rank, comm.size)
    # Seeded by data_seed, so that every trial is scored on the same samples.
    return train, ShardedLoader(source, comm, shard, settings.data_seed, 1, None, virtual_workers)
