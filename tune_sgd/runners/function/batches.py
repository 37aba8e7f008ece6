"""`FunctionBatches`: the training batches of a prepared loader, seeded and counted."""

import copy

from tune_sgd.data.batches import to_device
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.position import Position
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.runners.function.reports import Counts
from tune_sgd.training.batch_cursor import BatchCursor
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.utils.seeding import derive_seed, seed_all, step_seed


class FunctionBatches(BatchCursor):
    """It can also go back, after a pass that only looked at the data."""

    def __init__(self, loader: ShardedLoader, run: LockstepRun, counts: Counts, seed: int) -> None:
        super().__init__(loader)
        #: In the latest pass: the samples that this rank was handed, and those of all ranks.
        self.handed = 0
        self.total = 0
        self._run = run
        self._counts = counts
        self._seed = seed
        self.mark()

    def next(self, is_step: bool) -> LocalBatch | None:
        """Collective. The next batch, on the device, or None at the epoch's end.

        `is_step` is False if the loop counts steps itself, and may draw several batches in one.
        """
        state = self._run.state
        comm = self._run.comm.at("the next batch")
        position = state.position
        local = self.draw(position, comm)
        if local is None:
            return None
        if comm.device.type != "cpu":
            local = local._replace(batch=to_device(local.batch, comm.device))
        self.handed = local.size + (self.handed if position.batch else 0)
        self.total = local.total + (self.total if position.batch else 0)
        self._counts.add_training(local.samples)
        self._run.samples += local.total
        self._run.train_on(local)
        seed = step_seed(self._seed, position.global_step, comm.rank)
        seed_all(seed if is_step else derive_seed(seed, position.epoch, position.batch))
        return local

    def finish(self, position: Position) -> LocalBatch | None:
        self._run.train_on(None)
        return super().finish(position)

    def mark(self) -> None:
        self._mark = copy.copy(self._run.state.position), self._counts.trained, self._run.samples

    def rewind(self) -> None:
        """Goes back to where `mark` was called."""
        position, self._counts.trained, self._run.samples = self._mark
        self._run.state.position = copy.copy(position)
        self.reopen()
