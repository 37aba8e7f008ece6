"""`FunctionLoop`: `trial.epochs` and `trial.steps`, and the passes over the training data."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tune_sgd.data.source import describe
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.errors import warn
from tune_sgd.runners.function import guards
from tune_sgd.runners.function.batches import FunctionBatches
from tune_sgd.runners.function.prepared import Prepared
from tune_sgd.runners.function.reports import Reports
from tune_sgd.runners.function.same_work import SameWork
from tune_sgd.settings.groups import DataSettings
from tune_sgd.training import frames
from tune_sgd.training.backward_calls import Backward
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.user_code import mistake
from tune_sgd.utils.seeding import derive_seed, seed_all, step_seed


class Hooks:
    """Where a trial restores and pauses its loop. With no Tune, there is nothing to do."""

    def begin_loop(self) -> None:
        """Called when all is prepared, before the first epoch or step."""

    def offer_pause(self) -> None:
        """Called when the loop asks for an epoch, a step or a batch, where it can be saved."""

    def begin_epoch(self) -> None:
        """Called before the statements between `for epoch` and the epoch's first batch."""

    def begin_batches(self) -> None:
        """Called after the statements between `for epoch` and the epoch's first batch."""

    def end_loop(self) -> None:
        """Called when the loop is over or left, also by an error."""


class Seeds(NamedTuple):
    draws: int
    order: int


@dataclass
class _Epoch:
    """What has happened so far in an epoch of `trial.epochs`."""

    #: Stands for the iterator of the training pass, while that is running.
    token: object | None = None
    has_drawn: bool = False
    #: Whether there was a backward pass on one of the prepared loader's batches, or on other data.
    has_trained: bool = False
    has_trained_aside: bool = False


class FunctionLoop:
    """Hands the function its epochs, steps and batches, and counts them in the run's position."""

    def __init__(self, run: LockstepRun, settings: DataSettings, hooks: Hooks) -> None:
        self.run = run
        self.prepared = Prepared(run)
        self.settings = settings
        self.reports = Reports(run.comm)
        self.gradients = run.gradients
        self.batches: FunctionBatches | None = None
        #: What the loop counts, and how far. Set once the function has asked for it.
        self.unit: Literal["epoch", "global_step"] | None = None
        self.limit: int | None = None
        self.is_open = False
        self.in_epoch = False
        #: Whether the function has left the loop before its end.
        self.was_left = False
        #: Whether the function has asked for the worker count, as to divide its batch by that.
        self.has_read_ranks = False
        #: Set by the loaders while they are read.
        self.is_evaluating = False
        self.reads_whole = False
        #: Whether the last evaluation loader gave every rank all data, and when that pass began.
        self.evaluates_whole = False
        self.evaluated_at: tuple[int, int] | None = None
        #: What each step's random draws follow, and the loader's order. A restore sets them.
        self.seeds: Seeds | None = None
        self._state = run.state
        self._same_work = SameWork(run)
        self._comm = run.comm
        self._hooks = hooks
        self._open = contextlib.ExitStack()
        self._thread = 0
        #: Whether `steps` hands out the batches itself.
        self._cycles = False
        self._in_step = False
        self._epoch = _Epoch()

    @property
    def seed(self) -> int:
        return self.seeds.draws if self.seeds else self._state.seed

    @property
    def batch(self) -> LocalBatch | None:
        return self.batches.open if self.batches else None

    @property
    def progress(self) -> tuple[int, int]:
        """Changes with each training batch that is drawn, and with each step that has none."""
        return self.reports.counts.trained[
            0
        ], 0 if self.batches else self._state.position.global_step

    @property
    def has_data_per_rank(self) -> bool:
        return self.batches is not None and self.batches.loader.per_rank

    @property
    def is_after_pass(self) -> bool:
        """Whether the epoch's training pass is over, or the last epoch is."""
        is_over = self._epoch.has_trained and self._epoch.token is None
        return is_over if self.is_open else self.unit == "epoch"

    def epochs(self) -> Iterator[int]:
        with self._running():
            while self._goes_on():
                self._hooks.offer_pause()
                self.in_epoch = True
                self.is_evaluating = False
                self._hooks.begin_epoch()
                self._seed_alike("epoch", self._state.position.epoch)
                self._begin_own_batches()
                self._state.scored.watch()
                yield self._state.position.epoch
                self._comm.at("the end of an epoch").gather(None)
                self._same_work.judge(is_epoch_over=True)
                if not self._epoch.has_drawn:
                    self._hooks.begin_batches()
                    is_repeated = self._epoch.has_trained_aside and self._comm.size > 1
                    if is_repeated and self.batches and not self._comm.rank:
                        warn(guards.UNUSED_LOADER)
                self._end_epoch()

    def steps(self, cycles: bool) -> Iterator[Any]:
        self._cycles = cycles
        with self._running():
            while self._goes_on():
                if not self.gradients.are_unapplied:
                    self._hooks.offer_pause()
                step = self._state.position.global_step
                self.is_evaluating = False
                if cycles:
                    while (local := self._draw()) is None:
                        self._finish_batch()
                else:
                    seed_all(step_seed(self.seed, step, self._comm.rank))
                    self._state.scored.watch()
                    self._begin_own_batches()
                self._in_step = True
                yield (step, local.batch) if cycles else step  # type: ignore[union-attr]
                self._end_step()
                if not step:
                    self._warn_of_undivided_batches()

    def leave(self) -> None:
        """Ends the loop. It waits for no rank, since only this one may have had an error."""
        if not self.is_open:
            return
        self.was_left |= self.in_epoch or self._in_step
        if self._in_step:
            self._end_step()
        if self.in_epoch:
            self._end_epoch()
        self.is_open = False
        self._open.close()
        self._hooks.end_loop()
        self._state.scored.watch()
        self._seed_alike("after", self._state.position.global_step)

    def begin_pass(self) -> object | None:
        """A token for `next_batch` if this pass over the prepared loader is the one that trains."""
        if (
            not self.is_open
            or self._cycles
            or self._epoch.has_trained
            or not torch.is_grad_enabled()
        ):
            return None
        if self.unit == "global_step":
            self._finish_batch()
            return self._state.position.epoch
        if self._epoch.has_drawn and self.batches:
            # The last pass only looked at the data.
            self.batches.rewind()
        frames.advance_enumerate(self._state.position.batch)
        self._epoch.token = object()
        self.run.watcher.has_idled = False
        return self._epoch.token

    def next_batch(self, token: object) -> LocalBatch | None:
        if threading.get_ident() != self._thread:
            raise mistake(guards.READ_AHEAD)
        if not self.is_open or (self.unit == "epoch" and token is not self._epoch.token):
            raise mistake(guards.KEPT_ITERATOR)
        self._finish_batch()
        if self.unit == "global_step":
            return self._draw() if token == self._state.position.epoch else None
        assert self.batches is not None
        if not self._epoch.has_drawn:
            self._hooks.begin_batches()
            self.batches.mark()
            self._epoch.has_drawn = True
        if not self.batches.is_used_up and not self.gradients.are_unapplied:
            self._hooks.offer_pause()
        return self._draw()

    def end_pass(self, token: object) -> None:
        """Ends a pass over the training loader. As `leave`, it waits for no rank."""
        if token is self._epoch.token:
            self._finish_batch()
            self._epoch.token = None
            self._state.scored.watch()
            self._seed_alike("batches", self._state.position.epoch)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        seeds = self._comm.at("the start of the loop").gather(self._own_seeds())[0]
        self.seeds = self.seeds or seeds
        self.prepared.finish_building()
        self._state.schedule.reduce = self.reports.reduce
        strategy = self.prepared.strategy
        strategy.after_update = self._after_update(strategy.after_update)
        self._make_batches()
        self.is_open = True
        self._thread = threading.get_ident()
        self._optimizers = guards.with_inner(strategy.optimizers)
        self._open.enter_context(
            self.run.watcher.watching(self._backward, lambda: self.batch is not None)
        )
        self._open.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        try:
            self._hooks.begin_loop()
            frames.advance_enumerate(getattr(self._state.position, str(self.unit)))
            yield
        finally:
            self.leave()

    def _own_seeds(self) -> Seeds:
        """The trial's seed, unless the function has seeded torch or its loader itself."""
        draws = torch.initial_seed()
        loader = self.prepared.loader
        for owner in (loader, getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                return Seeds(draws, generator.initial_seed())
        return Seeds(draws, draws)

    def _make_batches(self) -> None:
        comm = self._comm
        strategy = self.prepared.strategy
        if self.prepared.loader is None:
            return
        source = describe(self.prepared.loader, "training", self.settings, {}, comm.rank, comm.size)
        shard = self.settings.shard_data
        assert self.seeds is not None
        loader = self.run.training_loader(source, self.seeds.order, strategy.models, shard)
        self.batches = FunctionBatches(loader, self.run, self.reports.counts, self.seed)

    def _warn_of_undivided_batches(self) -> None:
        is_shared = self._comm.size > 1 and bool(self.prepared.strategy.optimizers)
        if is_shared and not (self.batches or self.has_read_ranks or self._comm.rank):
            warn(guards.OWN_BATCHES)

    def _begin_own_batches(self) -> None:
        if self.batches is None:
            self.run.statistics.begin(total=None)

    def _goes_on(self) -> bool:
        done = getattr(self._state.position, str(self.unit))
        return self.is_open and not self.was_left and (self.limit is None or done < self.limit)

    def _draw(self) -> LocalBatch | None:
        assert self.batches is not None
        self.is_evaluating = False
        self.reads_whole = False
        self._state.scored.rest()
        return self.batches.next(is_step=self._cycles or self.unit == "epoch")

    def _finish_batch(self) -> None:
        if self.batches is None:
            return
        if self.batches.finish(self._state.position) and self.unit == "epoch":
            self._count_step()
        if self.batches.is_used_up and self.unit == "global_step":
            self._state.position.end_epoch()
            self.batches.reopen()

    def _count_step(self) -> None:
        self._state.position.global_step += 1
        self.gradients.end_step()

    def _end_step(self) -> None:
        self._in_step = False
        self._finish_batch()
        self._count_step()

    def _end_epoch(self) -> None:
        self._finish_batch()
        self._state.position.end_epoch()
        self.in_epoch = False
        self._epoch = _Epoch()
        if self.batches:
            self.batches.reopen()

    def _seed_alike(self, *parts: int | str) -> None:
        """Between steps the ranks draw alike, so that they make the same random decisions."""
        seed_all(derive_seed(self.seed, *parts))

    def _backward(self, call: Backward) -> None:
        if (batch := self.batch) is not None:
            self._epoch.has_trained = self.unit == "epoch"
        elif not self.is_evaluating:
            self._epoch.has_trained_aside = True
            has_idled = self.run.watcher.has_idled and self._epoch.has_drawn
            is_late = self.unit == "global_step" or (has_idled and self._comm.size > 1)
            if is_late and self.batches and not self.reads_whole:
                raise mistake(guards.READ_AHEAD)
            if self.batches or self.unit == "epoch":
                # Every rank has the same data, so a sum over it must not be added up again.
                self.gradients.declared = None
            if self.batches is None:
                call = self._same_work.measured(call)
        self.gradients.backward(call, batch, self.is_evaluating)
        if not self.is_evaluating:
            self._same_work.judge()
            self._state.scored.watch(in_batch=batch is not None)

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._optimizers:
            self.gradients.before_update(optimizer)
        # On a GPU, the hooks of a backward pass run in another thread.
        elif threading.get_ident() == self._thread or self.run.watcher.is_in_pass:
            guards.refuse_unprepared(optimizer)

    def _after_update(self, tick: Callable[[int], None]) -> Callable[[int], None]:
        def after_update(index: int) -> None:
            tick(index)
            self.gradients.after_update()
            if self.batches is None and self.in_epoch and not index:
                self._count_step()

        return after_update
