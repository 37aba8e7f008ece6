"""What a framework gets in place of the user's loaders: this rank's part of each global batch."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.position import Position
from tune_sgd.data.proxy import Proxy
from tune_sgd.data.source import Source, describe
from tune_sgd.data.splitting import Cursor, LocalBatch
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import DataSettings
from tune_sgd.training.batch_cursor import BatchCursor


def source_of(loader: Any, role: str) -> Source:
    if not isinstance(loader, DataLoader):
        raise SettingsError(
            f"The {role} data is a {type(loader).__name__}, but only a DataLoader can be cut among "
            "ranks. Put a dataset in one. Wrap other batches in an IterableDataset, and give "
            "DataLoader(that, batch_size=None)."
        )
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise SettingsError(
            f"The {role} loader has a DistributedSampler, so its batches would be cut among the "
            "ranks twice. Remove the sampler, and give shuffle=True if it shuffled."
        )
    return describe(loader, role, DataSettings(), {}, 0, 1)


@dataclass
class Place:
    """How far the trainer has come through one training loader."""

    #: The passes completed: the epochs, unless the loader cycles beside a longer one.
    passes: int = 0
    cursor: Cursor = field(default_factory=Cursor)


class Feed(Proxy):
    """Stands in for the `original` loader, and reads from the sharded one."""

    def __init__(self, original: DataLoader[Any], loader: ShardedLoader) -> None:
        super().__init__(original)
        self.original = original
        self.loader = loader

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        source = self.loader.source
        if (count := self.loader.count(0, Cursor())) is not None:
            return count
        # A stream with no length raises TypeError, which is how frameworks tell one.
        full, rest = divmod(len(source.dataset), source.batch_size or 1)
        return full + bool(rest and not source.drop_last)


class EvaluationFeed(Feed):
    """Each pass reads the whole data from its start."""

    #: The batch that was handed out last.
    current: LocalBatch | None = None

    def __iter__(self) -> Iterator[Any]:
        self.loader.close_epoch()
        cursor = Cursor()
        # The loader holds the subprocesses, so that it can stop them between two batches.
        while local := self.loader.next_batch(0, cursor):
            self.current = local
            cursor = local.cursor
            yield local.batch


class TrainingFeed(Feed):
    """A trainer may read ahead, so a batch moves the `place` only once it is taken for a step."""

    def __init__(
        self,
        original: DataLoader[Any],
        loader: ShardedLoader,
        place: Place,
        comm: Communicator,
        after_fetch: Callable[[], None],
    ) -> None:
        super().__init__(original, loader)
        self.place = place
        self._comm = comm
        self._after_fetch = after_fetch
        self._ahead: collections.deque[tuple[int, LocalBatch]] = collections.deque()
        #: The pass that follows, once this epoch has read one to its end.
        self._next_pass: int | None = None

    def __iter__(self) -> Iterator[Any]:
        passes = self._next_pass
        self._next_pass = None
        if passes is not None:
            return self._batches(passes, Cursor())
        self._ahead.clear()
        return self._batches(self.place.passes, self.place.cursor)

    def take(self) -> LocalBatch | None:
        """The oldest batch that was read but not yet trained on, without its data."""
        if not self._ahead:
            return None
        self.place.passes, local = self._ahead.popleft()
        self.place.cursor = local.cursor
        return local

    def batches_left(self) -> int | None:
        return self.loader.count(self.place.passes, self.place.cursor)

    def end_epoch(self) -> None:
        self.place.passes += 1
        self.place.cursor = Cursor()
        self._next_pass = None
        self.loader.close_epoch()

    def _batches(self, passes: int, cursor: Cursor) -> Iterator[Any]:
        reader = BatchCursor(self.loader)
        reader.reopen()
        read = Position(passes, batch=int(cursor != Cursor()), cursor=cursor)
        while local := reader.draw(read, self._comm):
            reader.finish(read)
            self._ahead.append((passes, local._replace(batch=None)))
            self._after_fetch()
            yield local.batch
        self._next_pass = passes + 1
        self._after_fetch()


def saved_places(places: Sequence[Place]) -> list[tuple[Any, ...]]:
    return [(place.passes, *place.cursor) for place in places]


def loaded_places(saved: Sequence[Sequence[Any]]) -> list[Place]:
    return [Place(passes, Cursor(*cursor)) for passes, *cursor in saved]
