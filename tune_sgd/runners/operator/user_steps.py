"""Keeping the promises for an operator that calls `backward()` itself, or runs its own loop."""

import weakref
from contextlib import AbstractContextManager

import torch

from tune_sgd.data.batches import first_tensor
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.state import OperatorState
from tune_sgd.training.backward_calls import Backward
from tune_sgd.training.backward_watcher import BackwardWatcher


class UserSteps:
    """Checks the backward passes of one call of `train`. The iterator calls `end_step`."""

    def __init__(self, state: OperatorState, batches_are_fresh: bool) -> None:
        """`batches_are_fresh` is False if the dataset itself may keep the batches alive."""
        self._state = state
        self._strategy = state.strategy
        self._batches_are_fresh = batches_are_fresh
        # Otherwise it does not matter in which step a batch is used.
        is_scheduled = state.schedule.follows("batch", "epoch")
        self._order_matters = self._strategy.comm.size > 1 or is_scheduled
        self._watcher = BackwardWatcher()
        #: The first batch, and those of the latest steps that had no backward pass.
        self._first: list[weakref.ref[torch.Tensor]] = []
        self._idle: list[weakref.ref[torch.Tensor]] = []

    def watching(self) -> AbstractContextManager[None]:
        return self._watcher.watching(self._backward, lambda: self._strategy.in_step)

    def end_step(self) -> None:
        step = self._state.step
        tensor = first_tensor(step.batch) if self._batches_are_fresh and step.samples else None
        batch = [] if tensor is None else [weakref.ref(tensor)]
        if not self._watcher.is_batch_used:
            self._idle = [*self._idle[-7:], *batch]
        elif not step.ordinal:
            self._first = batch
        self._watcher.end_step()

    def _backward(self, call: Backward) -> None:
        strategy = self._strategy
        if self._order_matters:
            self._check_order()
        if not strategy.managing:
            self._state.before_backward(call.loss)
            strategy.keeps_gradients = True
        with strategy.precision.autocast(False):
            call.run()

    def _check_order(self) -> None:
        """Raises if this backward pass seems to be on a batch whose step is over."""
        if self._strategy.in_step:
            is_late = any(batch() is not None for batch in self._idle)
        else:
            replays = self._state.step.ordinal and any(batch() is not None for batch in self._first)
            is_late = self._watcher.has_idled or bool(replays)
        if is_late:
            raise SettingsError(
                "train_epoch reads its iterator ahead, or keeps batches for later, so a gradient "
                "would get another step's weight and learning rate. Call backward() on each batch "
                "before taking the next. To accumulate, delay only optimizer.step()."
            )
