"""`LockstepRun`: what a loop that others own needs, to train one model on several ranks."""

import weakref

from torch import nn

from tune_sgd.checkpoint.file import SavedConfig
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.strategies.after_backward import AfterBackwardStrategy
from tune_sgd.strategies.batch_statistics import BatchStatistics
from tune_sgd.training.backward_watcher import BackwardWatcher
from tune_sgd.training.batch_cursor import smallest_batch
from tune_sgd.training.gradients import GradientAverager
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.training.results import ResultBuilder
from tune_sgd.training.state import TrainState
from tune_sgd.utils.timeline import Timeline


class LockstepRun:
    """The models stay bare. Each `backward()` is averaged once it has run."""

    def __init__(
        self,
        group: Communicator,
        seed: int,
        config: SavedConfig,
        results: ResultBuilder,
        strategy_class: type[AfterBackwardStrategy] = AfterBackwardStrategy,
    ) -> None:
        self.comm = Lockstep(group, self._moment)
        self.strategy = strategy_class(self.comm, Timeline())
        self.state = TrainState(self.strategy, config, seed, results)
        self.watcher = BackwardWatcher()
        self.gradients = GradientAverager(self.strategy, self.comm, self.watcher)
        self.statistics = BatchStatistics(self.strategy, self.comm.offer)
        #: All that may have subprocesses.
        self.loaders: weakref.WeakSet[ShardedLoader] = weakref.WeakSet()
        #: Since the last result: the training samples of all ranks, and the time spent evaluating.
        self.samples = 0
        self.evaluation_s = 0.0

    def train_on(self, batch: LocalBatch | None) -> None:
        """Names the batch that the loop has been handed. None when it is done with it."""
        # For a gradient that is taken without `backward()`, which works out its own share.
        self.strategy.share = 1 / self.comm.size if batch is None else batch.samples / batch.total
        if batch is None:
            self.statistics.end()
        else:
            self.statistics.begin(batch.total, not batch.samples)

    def settle(self, what: str) -> None:
        """Collective. Makes the ranks alike in all that a checkpoint holds only once."""
        self.comm.at(what)
        self.gradients.settle()
        self.strategy.buffers.share(self.comm)

    def detach(self) -> None:
        self.comm.group = None
        self.strategy.detach()
        # Loader subprocesses are forks, with copies of the group's sockets.
        for loader in self.loaders:
            loader.stop_subprocesses()

    def attach(self, group: Communicator) -> None:
        if group.size > 1:
            self.comm.group = group
            if self.strategy.is_sharded:
                self.strategy.attach(group)

    def training_loader(
        self, source: Source, seed: int, models: list[nn.Module], shard: bool = True
    ) -> ShardedLoader:
        """Collective."""
        loader = ShardedLoader(
            source, self.comm.at("the loaders"), shard, seed, smallest_batch(models)
        )
        self.loaders.add(loader)
        return loader

    def _moment(self) -> tuple[int, int]:
        return self.state.position.epoch, self.state.position.global_step
