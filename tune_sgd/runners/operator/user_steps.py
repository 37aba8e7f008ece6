"""Keeping the promises for an operator that calls `backward()` itself, or runs its own loop."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch

from tune_sgd.data.batches import first_tensor
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.loss_weights import LossWeights
from tune_sgd.strategies.backward_calls import Backward, intercepting
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.state import TrainState
from tune_sgd.utils import dtensors

#: For each parameter, which tensor its gradient is, and how often that has been written to.
_Gradients = dict[torch.Tensor, tuple[int, int]]


class UserSteps:
    """Watches one call of `train`. The iterator calls `end_step`."""

    def __init__(self, state: TrainState, weights: LossWeights, batches_are_fresh: bool) -> None:
        """`batches_are_fresh` is False if the dataset itself may keep the batches alive."""
        self._state = state
        self._weights = weights
        self._batches_are_fresh = batches_are_fresh
        # Otherwise it does not matter in which step a batch is used.
        self._order_matters = state.strategy.comm.size > 1 or state.schedule.follows(
            "batch", "epoch"
        )
        self._passes = 0
        #: Of the last backward pass: the gradients that it changed, and the updates before it.
        self._last_pass: tuple[_Gradients, int] | None = None
        self._has_idled = False
        #: The first batch, and those of the latest steps that had no backward pass.
        self._first: list[weakref.ref[Any]] = []
        self._idle: list[weakref.ref[Any]] = []

    def watching(self) -> AbstractContextManager[None]:
        return intercepting(self._backward)

    def end_step(self) -> None:
        self._settle_last_pass()
        step = self._state.step
        tensor = first_tensor(step.batch) if self._batches_are_fresh and step.samples else None
        batch = [] if tensor is None else [weakref.ref(tensor)]
        if not self._passes:
            self._has_idled, self._idle = True, [*self._idle[-7:], *batch]
        elif not step.ordinal:
            self._first = batch
        self._passes = 0

    def _backward(self, call: Backward) -> None:
        before = self._before_backward(call.loss)
        with self._state.strategy.precision.autocast(False):
            call.run()
        if before is not None:
            changed = {p: mark for p, mark in self._gradients().items() if mark != before.get(p)}
            self._last_pass = changed, self._state.strategy.updates

    def _before_backward(self, loss: torch.Tensor | None) -> _Gradients | None:
        """Returns the gradients as they are, if the loss is one to check."""
        strategy = self._state.strategy
        self._settle_last_pass()
        if self._order_matters:
            self._check_order()
        self._passes += 1
        if strategy.managing:
            return None
        strategy.keeps_gradients = True
        if self._weights.check is None or not strategy.in_step or loss is None:
            return None
        self._weights.note_loss(loss, self._state.step.batch, 1.0, self._passes)
        return self._gradients()

    def _settle_last_pass(self) -> None:
        """A loss whose gradients train nothing, as for an adversarial input, may be of any kind."""
        last, self._last_pass = self._last_pass, None
        if last is not None and self._weights.check is not None:
            changed, updates = last
            is_pending = any(
                p.grad is not None
                and (p.grad._version == version or dtensors.local(p.grad).to_dense().any())
                for p, (_, version) in changed.items()
            )
            if not (is_pending or (changed and self._state.strategy.updates > updates)):
                self._weights.check.forget((self._state.position.global_step, self._passes))

    def _gradients(self) -> _Gradients:
        parameters = (p for each in self._state.strategy.optimizers for p in parameters_of(each))
        return {p: (id(p.grad), p.grad._version) for p in parameters if p.grad is not None}

    def _check_order(self) -> None:
        """Raises if this backward pass seems to be on a batch whose step is over."""
        if self._state.strategy.in_step:
            is_late = any(batch() is not None for batch in self._idle)
        else:
            replays = self._state.step.ordinal and any(batch() is not None for batch in self._first)
            is_late = self._has_idled or bool(replays)
        if is_late:
            raise SettingsError(
                "train_epoch reads its iterator ahead, or keeps batches for later, so a gradient "
                "would get another step's weight and learning rate. Call backward() on each batch "
                "before taking the next. To accumulate, delay only optimizer.step()."
            )
