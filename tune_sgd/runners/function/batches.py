"""`Batches`: draws the training batches of a prepared loader, and keeps the position in it."""

import copy
from typing import Any

from tune_sgd.data.batches import to_device
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.runners.function.reports import Reports
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.training.state import TrainState
from tune_sgd.utils.seeding import derive_seed, seed_all, step_seed


class Batches:
    def __init__(
        self, state: TrainState, reports: Reports, comm: Lockstep, loader: ShardedLoader
    ) -> None:
        self.loader = loader
        #: The batch that was last drawn, until `finish`.
        self.open: LocalBatch | None = None
        #: Whether the epoch has no further batch.
        self.is_used_up = False
        #: In the latest pass: the samples that this rank was handed, and those of all ranks.
        self.handed, self.total = 0, 0
        self._state = state
        self._reports = reports
        self._comm = comm
        self._mark: Any = None

    def draw(self, is_step: bool) -> LocalBatch | None:
        """Collective. The next batch, or None at the epoch's end.

        `is_step` is False if the loop counts steps itself, and may draw several batches in one.
        """
        if self.is_used_up:
            return None
        state, loader, comm = self._state, self.loader, self._comm.at("the next batch")
        position = state.position
        local = loader.next_batch(position.epoch, position.cursor)
        loader.check_alike(local, comm)
        if loader.per_rank:
            local = local or loader.padding_batch()
            counts, ends = zip(*comm.gather((local.samples, local.last)), strict=True)
            local = local._replace(total=sum(counts), last=all(ends)) if any(counts) else None
        if local is None:
            if not position.batch:
                raise loader.empty_error()
            self.is_used_up = True
            return None
        if comm.device.type != "cpu":
            local = local._replace(batch=to_device(local.batch, comm.device))
        self.open, self.is_used_up = local, local.last
        if not position.batch:
            self.handed, self.total = 0, 0
        self.handed, self.total = self.handed + local.size, self.total + local.total
        self._reports.counts.add_training(local.samples)
        seed = step_seed(state.seed, position.global_step, comm.rank)
        seed_all(seed if is_step else derive_seed(seed, position.epoch, position.batch))
        return local

    def finish(self) -> bool:
        """Moves the position past the open batch. Returns whether there was one."""
        if (local := self.open) is None:
            return False
        self.open, position = None, self._state.position
        if local.samples or not self.loader.per_rank:
            position.cursor = local.cursor
        position.batch += 1
        return True

    def reopen(self) -> None:
        """Goes on from the state's position, which has been changed."""
        self.loader.close_epoch()
        self.open, self.is_used_up = None, False

    def mark(self) -> None:
        self._mark = copy.copy(self._state.position), self._reports.counts.trained

    def rewind(self) -> None:
        """Goes back to the `mark`."""
        self._state.position = copy.copy(self._mark[0])
        self._reports.counts.trained = self._mark[1]
        self.reopen()
