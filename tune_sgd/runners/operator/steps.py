"""The iterators that operators loop over. They begin and end each step, whoever runs the loop."""

import collections
import itertools
from typing import Any, Self

from tune_sgd.data.batches import to_device
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import Cursor, LocalBatch
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.loss_weights import LossWeights, Weighing
from tune_sgd.runners.operator.state import OperatorState, Step, VirtualBatch, own_step_error
from tune_sgd.runners.operator.user_steps import UserSteps
from tune_sgd.strategies.replication import Copies
from tune_sgd.strategies.sync_batch_norm import SyncBatchNorms
from tune_sgd.training.batch_cursor import BatchCursor
from tune_sgd.utils.seeding import derive_seed, rng_fingerprint, seed_all


class Steps:
    """What the iterators for training and for validation share."""

    def __init__(self, state: OperatorState, loader: ShardedLoader, weights: LossWeights) -> None:
        self._state = state
        self._strategy = state.strategy
        self._comm = state.strategy.comm
        self._loader = loader
        self._weights = weights
        self.length: int | None = None
        #: The batches that are done, and the samples of this rank that counted.
        self.batches = 0
        self.samples = 0
        self._on_cpu = self._comm.device.type == "cpu"
        self._weighing: Weighing | None = None
        self._whole_data: Any = None
        self._is_used_up = False

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The length of a stream, or of data per rank, is not known in advance.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def _make_current(self, local: LocalBatch, batch_idx: int, is_shared: bool = False) -> Step:
        """Moves a batch to the device, finds its weight, and makes it the state's `step`.

        A weight that `is_shared` with other ranks must be read now. Any other can wait.
        """
        state = self._state
        batch = local.batch if self._on_cpu else to_device(local.batch, self._comm.device)
        if self._weighing is None:
            self._weighing = self._weights.weighing(batch, self._whole_data)
        counts = local.size, local.samples, local.samples, batch_idx, self.batches
        state.step = Step(batch, *counts, local.batch)
        if local.samples and self._weighing != "samples":
            weight = self._weights.weight_of_step(state.step, is_shared)
            state.step = state.step._replace(weight=weight)
        return state.step


class TrainingSteps(Steps):
    """The batches of one call of `train`: `num_steps` of them, or the rest of the epoch."""

    def __init__(
        self,
        state: OperatorState,
        loader: ShardedLoader,
        weights: LossWeights,
        num_steps: int | None,
    ) -> None:
        super().__init__(state, loader, weights)
        self.length = num_steps or loader.count(state.position.epoch, state.position.cursor) or None
        self._num_steps = num_steps
        # Scan the targets for `ignore_index` once, so that each step can skip an all-gather or a
        # check. A lone replica that takes a few steps would not gain.
        if num_steps is None or state.is_split:
            self._whole_data = loader.tensors
        self._ended = False
        self._generators = b""
        self._sync_norms = SyncBatchNorms(self._strategy.models if self._comm.size > 1 else [])
        is_synced = state.statistics.wanted and self._strategy.buffers.has_batch_norm
        weights.are_parts_collective = bool(self._sync_norms or is_synced)
        #: Set for an operator with its own step or loop.
        self.user_steps: UserSteps | None = None
        self._cursor = BatchCursor(loader)
        #: The buffers from before a padding batch, which must not move them.
        self._buffers: Copies = []

    def __iter__(self) -> Self:
        if self._is_used_up:
            raise SettingsError(
                "train_epoch began a second pass over its iterator, which gives each batch once. "
                "Make one pass in each call, or read the data yourself for other work."
            )
        return self

    def __next__(self) -> Any:
        self.finish_step()
        if self._ended:
            self._is_used_up = True
            raise StopIteration
        state = self._state
        with self._strategy.timeline.span("data"), self._strategy.precision.autocast(False):
            while (step := self._begin_step()) is None:
                # Nothing was left, as when a larger batch meets drop_last on a restore.
                self._end_epoch()
        self._seed_step()
        if state.draws is None:
            self._generators = rng_fingerprint()
        return step.batch

    def finish_step(self) -> None:
        """Ends the step on the batch that was last handed out, and advances the position."""
        strategy = self._strategy
        position = self._state.position
        local = self._cursor.finish(position)
        if local is None:
            return
        if self._state.draws is None:
            self._state.draws = self._generators != rng_fingerprint()
        self._state.statistics.wait()
        self._state.statistics.end()
        strategy.end_step()
        self._sync_norms.hide_samples(False)
        if self.user_steps is not None:
            self.user_steps.end_step()
        if self._weights.micro_batch_size and not strategy.has_managed:
            raise SettingsError(
                f"micro_batch_size={self._weights.micro_batch_size} has no effect, because the "
                "operator makes its own step. Override only compute_loss, or leave it out."
            )
        strategy.buffers.restore(self._buffers)
        strategy.buffers.share_after_step(self._comm)
        position.global_step += 1
        self.batches += 1
        self.samples += local.samples
        self._state.schedule.tick("batch")
        if local.last:
            self._end_epoch()
        self._ended = local.last if self._num_steps is None else self.batches == self._num_steps

    def _seed_step(self) -> None:
        self._state.seed_step(self._comm.rank)

    def _begin_step(self) -> Step | None:
        """Loads the next batch, and works out this rank's share. None if no rank has one."""
        comm = self._comm
        local = self._cursor.draw(self._state.position, comm, self._weigh)
        if local is None:
            return None
        step = self._state.step
        share = local.samples / local.total
        if weights := self._cursor.weights:
            share = step.weight / sum(weights) if any(weights) else share
        elif self._state.is_split and step.weight != local.samples:
            raise SettingsError(
                "Some targets are -100, which the loss ignores, so the ranks' samples count "
                "unevenly. Override loss_weight(batch) to return (target != -100).sum()."
            )
        self._buffers = [] if local.samples else self._strategy.buffers.copy()
        self._sync_norms.hide_samples(not local.samples)
        if self._sync_norms and self.user_steps is None:
            # Its backward pass mixes the ranks' gradients, so they must be weighted before that.
            self._strategy.loss_factor = share * comm.size
            share = 1 / comm.size if local.samples else 0
        # Virtual ranks and micro-batches run in turn, so no pass has the whole batch.
        is_cut = local.total > (self._weights.micro_batch_size or local.total)
        statistics = self._state.statistics
        if self._state.virtual is None:
            statistics.begin(None if is_cut else local.total, not local.samples)
        self._state.is_muted = statistics.is_on and bool(local.samples) and not share
        self._strategy.begin_step(1 / comm.size if self._state.is_muted else share)
        return step

    def _weigh(self, local: LocalBatch) -> float | None:
        """Makes `local` the current batch. Returns its weight, if the other ranks need that."""
        step = self._make_current(local, self._state.position.batch, self._comm.size > 1)
        is_shared = self._loader.per_rank or self._weighing == "shared"
        return step.weight if is_shared and self._state.is_split else None

    def _end_epoch(self) -> None:
        self._state.position.end_epoch()
        self._cursor.reopen()
        self._state.schedule.tick("epoch")


class VirtualTrainingSteps(TrainingSteps):
    """Hands out a `VirtualBatch` for each step, whose turns the default `train_batch` runs."""

    def finish_step(self) -> None:
        if self._cursor.open is not None and not self._strategy.has_managed:
            raise own_step_error()
        super().finish_step()

    def _seed_step(self) -> None:
        # Each turn is seeded as it begins. What an operator draws before them is alike everywhere.
        if self.user_steps is not None:
            self._state.seed_step(0)

    def _make_current(self, local: LocalBatch, batch_idx: int, is_shared: bool = False) -> Step:
        state = self._state
        steps = {}
        assert state.virtual is not None
        state.virtual.begin_step()
        for rank, part in self._loader.parts_of(local):
            state.virtual.current = rank  # For `loss_weight`, which needs no buffer.
            steps[rank] = super()._make_current(part, batch_idx, is_shared=True)
        state.virtual.current = None
        weight = sum(step.weight for step in steps.values())
        # As among real ranks, samples count if there is no weight. Mere padding counts nowhere.
        measure = "weight" if weight else "samples" if local.samples else "size"
        total = sum(getattr(step, measure) for step in steps.values())
        turns = [(rank, step, getattr(step, measure) / total) for rank, step in steps.items()]
        counts = local.size, local.samples, weight, batch_idx, self.batches
        state.step = Step(VirtualBatch(turns), *counts)
        return state.step


class ValidationSteps(Steps):
    """What the loader gives this rank of the first `num_steps` batches, or of all."""

    def __init__(
        self,
        state: OperatorState,
        loader: ShardedLoader,
        weights: LossWeights,
        num_steps: int | None,
    ) -> None:
        super().__init__(state, loader, weights)
        self.length = loader.count_shares(num_steps)
        self._num_steps = num_steps
        self._rewind()

    def __iter__(self) -> Self:
        if self._is_used_up:
            self._rewind()
        return self

    def _rewind(self) -> None:
        self._batches = enumerate(itertools.islice(self._loader.read(0, Cursor()), self._num_steps))
        self._is_used_up = False
        self._has_begun = False
        self.batches = 0
        self.samples = 0
        #: Of the current batch, the parts that are left, each with its place and its rank.
        self._parts: collections.deque[tuple[int, int, LocalBatch]] = collections.deque()

    def __next__(self) -> Any:
        if not self._has_begun:
            self._has_begun = True
            self._state.scored.begin_validation()
        while not self._parts:
            with self._strategy.timeline.span("data"), self._strategy.precision.autocast(False):
                batch_idx, local = next(self._batches, (0, None))
            self._loader.check_alike(local, self._comm)
            if local is None:
                self._is_used_up = True
                self._state.switch_to(None)
                self._comm.idle()
                raise StopIteration
            parts = self._loader.parts_of(local)
            self._parts.extend((batch_idx, rank, part) for rank, part in parts if part.samples)
        batch_idx, rank, local = self._parts.popleft()
        self._state.switch_to(rank)
        step = self._make_current(local, batch_idx)
        self.batches += 1
        self.samples += local.samples
        seed_all(
            derive_seed(
                "validate", self._state.seed, batch_idx, 0 if self._state.reads_whole else rank
            )
        )
        return step.batch
