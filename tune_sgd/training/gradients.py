"""`GradientAverager`: what the loop's `backward()` and `optimizer.step()` do on several ranks."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer

from tune_sgd.data.splitting import LocalBatch
from tune_sgd.strategies.after_backward import AfterBackwardStrategy, kinds_of
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.strategies.muting import mute
from tune_sgd.training.backward_calls import Backward
from tune_sgd.training.backward_watcher import BackwardWatcher
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.training.loss_divisors import Term, read, shared_divisors, terms_of
from tune_sgd.training.user_code import mistake

Weight = float | Literal["sum"]


def as_weight(value: Any) -> Weight | None:
    """What the user has said that a loss is a mean over. None if that is no weight."""
    if isinstance(value, str):
        return "sum" if value == "sum" else None
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return number if 0 <= number < math.inf else None


class _RankPass(NamedTuple):
    """What one rank tells the others of its backward pass."""

    #: 0 for a padding batch.
    samples: int
    declared: Weight | None
    terms: list[Term]
    kinds: bytes
    is_unsynced: bool
    labels: float | None


class Labels(NamedTuple):
    """A rank's labelled targets, for a trainer that counts them and hands the model a divisor."""

    targets: float
    divisor: float | None


class GradientAverager:
    """Works out each rank's share of a backward pass, and has the strategy add up the gradients."""

    def __init__(
        self,
        strategy: AfterBackwardStrategy,
        comm: Lockstep,
        watcher: BackwardWatcher,
    ) -> None:
        #: From `trial.loss_weight`, for the next pass.
        self.declared: Weight | None = None
        #: What the loss counts by, unless that is declared or a class loss shows it.
        self.labels: Labels | None = None
        #: What this rank's loss counted for in the last pass.
        self.share = 1.0
        self.no_sync = False
        #: Whether the ranks' losses have counted by something else than their samples.
        self.is_weighted = False
        #: Whether the next backward pass goes through `trial.gather`.
        self.has_gathered = False
        self._strategy = strategy
        self._comm = comm
        self._watcher = watcher
        self._in_backward = False
        #: Whether a backward pass has come since the last update.
        self._is_pending = False
        #: Whether a step's first pass has found gradients from before, or none. A loop that never
        #: finds any needs none in its checkpoints.
        self._found: set[bool] = set()
        self._is_first_pass = False
        #: The last pass, and its weights. Most passes are like the last.
        self._last: tuple[Any, list[_RankPass], list[float]] = None, [], []

    @property
    def are_unapplied(self) -> bool:
        strategy = self._strategy
        is_due = self._is_pending and bool(strategy.optimizers)
        return is_due and any(parameter.grad is not None for parameter in strategy.parameters)

    def end_step(self) -> None:
        self._is_first_pass = True
        self.has_gathered = False
        self._watcher.end_step()

    def is_repeat(self, tensor: torch.Tensor, batch: LocalBatch | None) -> bool:
        """Whether a tensor to be gathered is of a padding batch, which repeats others' samples."""
        if batch is None or batch.samples:
            return False
        # A loss gathers the batch's values in any shape. Other code may gather a running total.
        is_for_loss = tensor.requires_grad or self.has_gathered
        return is_for_loss or (tensor.ndim > 0 and len(tensor) == batch.size)

    def settle(self) -> None:
        """Collective. Readies the gradients for a checkpoint."""
        if any(self._comm.gather(self._strategy.is_unsynced)):
            self._strategy.sync()
        self._strategy.keeps_gradients = self.are_unapplied or self._found != {False}

    def backward(self, call: Backward, batch: LocalBatch | None, is_evaluating: bool) -> None:
        """Collective unless `is_evaluating`. Without a `batch`, the ranks count equally."""
        strategy = self._strategy
        declared = self.declared
        self.declared = None
        if self._is_first_pass and True not in self._found:
            self._found.add(any(parameter.grad is not None for parameter in strategy.parameters))
        self._is_first_pass = False
        self._is_pending |= not is_evaluating
        if self._comm.size == 1:
            call.run()
        elif is_evaluating and strategy.is_sharded:
            self._run_sharded(call, 1 / self._comm.size)
        elif is_evaluating:
            strategy.add_unsynced(self._run(call), 1 / self._comm.size)
        else:
            self._exchange(call, batch, declared)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._in_backward:
            raise mistake(
                "An optimizer steps inside backward(), where the ranks' gradients are not averaged "
                "yet. Step it after backward() has returned."
            )
        if self._strategy.is_unsynced and any(p.grad is not None for p in parameters_of(optimizer)):
            raise mistake(
                "The gradients have not been averaged, because the last backward() was under "
                "no_sync() or in an evaluation loop. Make that call outside them."
            )
        # Here too, for a wrapper such as SAM, whose own `step` the loop may never call.
        self._is_pending = False

    def after_update(self) -> None:
        self._is_pending = False

    def _run(self, call: Backward) -> list[torch.Tensor | None]:
        self._in_backward = True
        try:
            return self._strategy.isolated(call.run)
        finally:
            self._in_backward = False

    def _run_sharded(self, call: Backward, share: float) -> None:
        """FSDP sums the gradients during the pass, so it needs the share before it."""
        self._strategy.begin_step(share)
        self._in_backward = True
        try:
            call.run()
        finally:
            self._in_backward = False
            self._strategy.end_step()

    def _exchange(self, call: Backward, batch: LocalBatch | None, declared: Weight | None) -> None:
        if call.creates_graph:
            raise mistake(
                "Gradients that carry a graph cannot be averaged over the ranks. Take those with "
                "torch.autograd.grad(..., create_graph=True), and call backward() without it."
            )
        loss = call.loss
        strategy = self._strategy
        terms = []
        if self._is_alike(loss):
            declared = None  # Any weights that add up to 1 give its gradient.
        elif loss is not None and batch is not None and declared is None:
            terms = terms_of(loss)
        logged = None if declared == "sum" or call.retains_graph else loss
        needs_share = strategy.is_sharded or strategy.is_coupled
        fresh = [] if needs_share else self._run(call)
        value = None if logged is None else logged.item()
        own = (
            1 if batch is None else batch.samples,
            declared,
            read(terms, value),
            kinds_of(fresh),
            strategy.is_unsynced,
            None if self.labels is None else self.labels.targets,
        )
        gathered = self._comm.at("backward()").gather((own, value, strategy.has_parted))
        ranks, losses, parted = zip(*gathered, strict=True)
        strategy.has_parted = any(parted)
        known, parts, weights = self._last
        if ranks != known:
            parts = [_RankPass(*each) for each in ranks]
            weights = _weights(parts)
            each = [w / p.samples for w, p in zip(weights, parts, strict=True) if p.samples]
            self.is_weighted |= not math.isclose(min(each), max(each)) and declared != "sum"
            self._last = ranks, parts, weights
        total = 1.0 if declared == "sum" else sum(weights)
        share = weights[self._comm.rank] / total
        self.share = share
        if (
            strategy.is_coupled
            and loss is not None
            and parts[self._comm.rank].samples
            and not share
        ):
            mute(loss)
            share = 1 / self._comm.size
        strategy.share = share
        self.has_gathered &= call.retains_graph
        kinds = [part.kinds for part in parts]
        if needs_share and not strategy.is_sharded:
            fresh = self._run(call)
            kinds = self._comm.gather(kinds_of(fresh))
        if strategy.is_sharded:
            self._run_sharded(call, share)
            strategy.buffers.share_known(self._comm)
        elif self.no_sync:
            strategy.add_unsynced(fresh, share)
        else:
            strategy.is_unsynced = any(part.is_unsynced for part in parts)
            strategy.add_averaged(fresh, share, kinds)
            # Running statistics too, since the loop may evaluate at any moment.
            strategy.buffers.share_known(self._comm)
        if logged is not None and None not in losses:
            # The whole batch's loss, so that the loop logs what one process would.
            counted = (w * each for w, each in zip(weights, losses, strict=True) if w)
            logged.data.fill_(sum(counted) / sum(weights))

    def _is_alike(self, loss: torch.Tensor | None) -> bool:
        """Collective. Whether every rank has computed the whole batch's loss from gathered rows."""
        if loss is None or not self.has_gathered:
            return False
        first, *others = self._comm.at("backward()").gather(loss.item())
        return all(math.isclose(first, other, rel_tol=1e-6) for other in others)


def _weights(parts: Sequence[_RankPass]) -> list[float]:
    """What each rank's loss counts for."""
    declared = [part.declared for part in parts]
    if len({type(each) for each in declared}) > 1:
        raise mistake("The ranks did not all call trial.loss_weight in the same way before this.")
    weights: list[Any] = [part.samples for part in parts]
    has_labels = all(part.labels is not None for part in parts)
    if declared[0] is not None:
        weights = [1.0 if each == "sum" else each for each in declared]
    elif divisors := shared_divisors([part.terms for part in parts], class_losses_only=has_labels):
        weights = divisors
    elif has_labels:
        weights = [part.labels for part in parts]
    weights = [weight if part.samples else 0 for weight, part in zip(weights, parts, strict=True)]
    return weights if any(weights) else [part.samples for part in parts]
