"""`TrainingOperator`: the hooks through which a user changes training, and their defaults."""

import collections
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.data.batches import count_samples
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator import default_loss
from tune_sgd.runners.operator.accumulator import MetricAccumulator
from tune_sgd.runners.operator.default_loss import Prediction
from tune_sgd.runners.operator.loss_weights import LossWeights
from tune_sgd.runners.operator.state import OperatorState, Step, VirtualBatch, own_step_error
from tune_sgd.settings.checks import accepts
from tune_sgd.utils.metrics import checked_metrics, merge_totals, prefixed


@dataclass
class OperatorContext:
    """All that the default hooks need, in one attribute, so that no name of a subclass clashes."""

    state: OperatorState
    weights: LossWeights
    #: What the last accuracy was a mean over: tokens, if the targets are sequences.
    answers: Any = None
    #: During validation, where `compute_loss` leaves the scores and targets for the accuracy.
    predictions: list[Prediction] | None = None
    #: Gives a batch of the run's own data, which shows `predict_batch` where the target is.
    example_batch: Callable[[], Any] = lambda: None


class TrainingOperator:
    """What each replica does with its batches. Override the lowest hook that will do.

    Every rank has its own instance. Batches arrive on `device` and are never empty. The models are
    the bare modules from `model_creator`, and `backward()` averages their gradients over the ranks.

    Example:
        >>> import torch, tune_sgd
        >>> class Autoencoder(tune_sgd.TrainingOperator):
        ...     def compute_loss(self, batch):
        ...         return (self.model(batch) - batch).square().mean()
        >>> with tune_sgd.PyTorchTrainer(
        ...     lambda config: torch.nn.Linear(4, 4),
        ...     lambda config: list(torch.randn(256, 4)),
        ...     training_operator_cls=Autoencoder,
        ...     num_workers=0,
        ... ) as trainer:
        ...     first, second = trainer.train(), trainer.train()
        >>> second["train_loss"] < first["train_loss"]
        True
    """

    #: How a metric from a batch hook is reduced, if not by its mean. "sum", "min", "max" or "last".
    reductions: ClassVar[Mapping[str, str]] = {}
    #: What a diverged trial reports for the operator's own metrics, by name.
    worst: ClassVar[Mapping[str, float]] = {}

    #: The hyperparameters.
    config: dict[str, Any]
    #: From `loss_creator`, else `MSELoss`. `setup` may replace it.
    criterion: Any

    _tune_sgd: OperatorContext

    def setup(self, config: dict[str, Any]) -> None:
        """Called on every rank after the creators, with the generators seeded alike."""

    def state_dict(self) -> dict[str, Any]:
        """The operator's own state. Called on every rank; a checkpoint keeps rank 0's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank with what rank 0's `state_dict` returned, after the weights."""

    def compute_loss(self, batch: Any) -> torch.Tensor:
        """The mean loss of a batch, or of one micro-batch, in training and in validation.

        Ranks may call it a different number of times, so it must hold no collective.
        """
        context = self._tune_sgd
        criterion = self.criterion
        if isinstance(batch, VirtualBatch):
            raise own_step_error()
        is_split = context.state.is_split or context.weights.micro_batch_size
        if is_split and getattr(criterion, "reduction", None) == "sum":
            raise SettingsError(
                "The loss has reduction='sum', but the parts of a batch are averaged, so its "
                "gradient would change with the worker count. Use reduction='mean'."
            )
        given = criterion is not context.weights.fallback_criterion
        loss, prediction = default_loss.forward(self.model, criterion, given, batch)
        if context.predictions is not None:
            context.predictions[:] = [prediction]
        return loss  # type: ignore[no-any-return]

    def loss_weight(self, batch: Any) -> float | torch.Tensor:
        """What the loss of `batch` is a mean over: by default its samples.

        It weighs this rank's gradient and its `loss` metric. It must hold no collective.
        """
        return self._tune_sgd.weights.default_weight(batch)

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Makes one step and returns its metrics. Every rank calls it, in lockstep.

        A rank with no share of a batch gets repeated samples, which count for nothing.
        """
        state = self._tune_sgd.state
        learn = _forward_backward if state.virtual is None else _take_turns
        return {"loss": state.strategy.managed_step(learn, self, batch)}

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Returns a batch's metrics, in eval mode and with gradients off.

        If you override it, every rank gets every batch whole, unless `shard_validation` is set.
        Then a rank with no share of a batch skips it, so this must hold no collective.
        """
        context = self._tune_sgd
        counts: list[Any] = []
        metrics: dict[str, Any] = {"loss": 0.0}
        for part, fraction in context.weights.micro_batches(batch):
            loss, prediction = _loss_and_prediction(self, part, fraction)
            if fraction:
                metrics["loss"] = metrics["loss"] + loss
            counts.append(prediction and default_loss.count_correct(prediction, self.criterion))
        if all(counts):
            right, context.answers = (sum(column) for column in zip(*counts, strict=True))
            metrics["accuracy"] = torch.as_tensor(right).double() / context.answers
        return metrics

    def train_epoch(self, iterator: Iterator[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Trains on the batches of one call of `train`, and returns metrics. Runs on every rank.

        Taking the next batch ends a step: it advances `global_step` and any scheduler that is due.
        This base method is collective, and returns the metrics of all ranks, with their prefix.
        """
        return _run_batches(self, self.train_batch, iterator, info, "train_")

    def validate(self, iterator: Iterator[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Validates, and returns metrics. Runs on every rank.

        If you override it, each rank's iterator has all data, unless `shard_validation` is set.
        This base method is collective, and returns the metrics of all ranks, with their prefix.
        """
        return _run_batches(self, self.validate_batch, iterator, info, "val_")

    def predict_batch(self, batch: Any) -> Any:
        """A batch's outputs for `predict`, in eval mode and with gradients off. No collective.

        Return a tensor with a row for each sample, a list with an item for each, or a tuple or
        dict of those. By default, the output of `inference_model` on the batch less its target.
        """
        model = _only(inference_models(self), "model")
        return default_loss.predict(model, batch, self._tune_sgd.example_batch)

    def inference_model(self) -> Any:
        """What `get_model`, `load_model`, `best_model` and `predict` use, such as a moving average.

        It must have the shape of what `model_creator` returns. By default it is that.
        """
        return self.models[0] if len(self.models) == 1 else self.models

    @property
    def models(self) -> list[nn.Module]:
        """What `model_creator` returned, as a list."""
        return self._tune_sgd.state.strategy.models

    @property
    def optimizers(self) -> list[Optimizer]:
        """What `optimizer_creator` returned, as a list."""
        return self._tune_sgd.state.strategy.optimizers

    @property
    def schedulers(self) -> list[Any]:
        """What `scheduler_creator` returned, as a list."""
        return self._tune_sgd.state.schedulers

    @property
    def model(self) -> Any:
        """The one model."""
        return _only(self.models, "model")

    @property
    def optimizer(self) -> Any:
        """The one optimizer."""
        return _only(self.optimizers, "optimizer")

    @property
    def scheduler(self) -> Any:
        """The one scheduler, or None."""
        return _only(self.schedulers, "scheduler") if self.schedulers else None

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """The loss scaler, for a step of your own. It does nothing unless precision is "fp16"."""
        return self._tune_sgd.state.strategy.precision.scaler

    @property
    def device(self) -> torch.device:
        """Where this rank's models and batches are."""
        return self._tune_sgd.state.strategy.comm.device

    @property
    def world_rank(self) -> int:
        """This replica's rank, from 0. In the hooks for a virtual rank's batch, that rank."""
        return self._tune_sgd.state.rank_and_size[0]

    @property
    def world_size(self) -> int:
        """The number of replicas. In the hooks for a virtual rank's batch, `virtual_workers`."""
        return self._tune_sgd.state.rank_and_size[1]

    @property
    def epoch(self) -> int:
        """The epochs completed."""
        return self._tune_sgd.state.position.epoch

    @property
    def global_step(self) -> int:
        """The steps completed."""
        return self._tune_sgd.state.position.global_step


def overridden_hooks(kind: type[TrainingOperator]) -> set[str]:
    hooks = {name: value for name, value in vars(TrainingOperator).items() if callable(value)}
    return {name for name, hook in hooks.items() if getattr(kind, name) is not hook}


def inference_models(operator: TrainingOperator) -> list[nn.Module]:
    # On the class, since an operator may keep a model in an attribute of this name.
    hook = type(operator).inference_model
    is_hook = inspect.isfunction(hook) and accepts(hook, 1)
    given = hook(operator) if is_hook else operator.models
    models = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(model, nn.Module) for model in models):
        raise SettingsError(f"inference_model returned a {type(given).__name__}, not a module.")
    return models


def _run_batches(
    operator: TrainingOperator,
    hook: Callable[[Any, dict[str, Any]], Any],
    iterator: Iterator[Any],
    info: dict[str, Any],
    prefix: str,
) -> dict[str, Any]:
    """Calls `hook` on each batch, and reduces its metrics over batches and ranks."""
    context = operator._tune_sgd
    training = prefix == "train_"
    state = context.state
    skip_overflows = training and state.strategy.precision.scales_loss
    # One for each rank that this replica runs, so that they merge as real ranks' would.
    accumulators: dict[int, MetricAccumulator] = collections.defaultdict(
        lambda: MetricAccumulator(operator.reductions, prefix, skip_overflows)
    )
    for count, batch in enumerate(iterator):
        step = state.step
        context.answers = None
        rank = state.rank_and_size[0]
        if step.ordinal != count and batch is not step.batch:
            # The user's loop has read ahead, so the current step is another batch's.
            size = count_samples(batch)
            step = Step(batch, size, size, context.weights.weight_of(batch), count)
        place = {"batch_idx": step.batch_idx, "global_step": state.position.global_step}
        metrics = checked_metrics(hook(batch, {**info, **place}), hook.__name__)
        if step.samples:
            order = count if training else step.batch_idx
            accumulators[rank].add(metrics, order, step.samples, step.weight, context.answers)
    own = [accumulators[rank].totals() for rank in sorted(accumulators)]
    ranks = list(itertools.chain(*state.strategy.comm.gather(own)))
    if state.reads_whole:
        # Each metric once, from the lowest rank that has it.
        ranks = [dict(collections.ChainMap(*ranks))]
    return prefixed(merge_totals(ranks), prefix)


def _take_turns(operator: TrainingOperator, batch: Any) -> torch.Tensor:
    """Accumulates the gradients of this replica's virtual ranks, and returns their loss."""
    state = operator._tune_sgd.state
    whole = state.step
    total = 0.0
    if not isinstance(batch, VirtualBatch) or batch is not whole.batch:
        raise own_step_error()
    # Turns that count for nothing go first, so that their gradients, maybe NaN, can be wiped. They
    # run because a real rank's would move buffers, and mark parameters as used.
    turns = sorted(batch.turns, key=lambda turn: bool(turn[2]))
    for rank, state.step, fraction in turns:
        state.switch_to(rank)
        state.seed_step(rank)
        loss: Any = _forward_backward(operator, state.step.batch, fraction, rank == turns[-1][0])
        if fraction:
            total = total + loss
        else:
            for optimizer in operator.optimizers:
                optimizer.zero_grad(set_to_none=False)
    state.switch_to(None)
    state.step = whole
    if type(operator).train_batch is not TrainingOperator.train_batch:
        # What it draws next must not depend on which rank had the last turn.
        state.seed_step(-1)
    return total  # type: ignore[return-value]


def _forward_backward(
    operator: TrainingOperator, batch: Any, scale: float = 1.0, exchanges: bool = True
) -> torch.Tensor:
    """Accumulates the gradients of a batch's micro-batches. Returns its loss, times `scale`."""
    context = operator._tune_sgd
    strategy = context.state.strategy
    if context.weights.micro_batch_size is None:
        strategy.backward(loss := _loss(operator, batch, 1.0, True, scale), exchanges)
        return loss.detach()
    parts = context.weights.micro_batches(batch, training=True)
    if not context.weights.are_parts_collective:
        # A part that weighs nothing has no mean. One is kept, so that the rank still exchanges.
        parts = [part for part in parts if part[1]] or [(parts[0][0], 1.0)]
    total: Any = 0.0
    padding = strategy.padding_passes(len(parts))
    for index, (part, fraction) in enumerate(parts):
        loss = _loss(operator, part, fraction, True, scale)
        strategy.backward(loss, last=exchanges and index == len(parts) - 1)
        total = total + loss.detach() if fraction else total
    for _ in range(padding):
        share = strategy.share
        strategy.share = 0.0
        with strategy.buffers.kept():
            # A weight penalty's gradient reaches the shards directly, whatever the share.
            strategy.backward(0 * operator.compute_loss(parts[0][0]))
        strategy.share = share
    return total  # type: ignore[no-any-return]


def _loss(
    operator: TrainingOperator, batch: Any, fraction: float, training: bool, scale: float = 1.0
) -> torch.Tensor:
    context = operator._tune_sgd
    with context.state.strategy.timeline.span("forward"):
        loss = operator.compute_loss(batch)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
        raise SettingsError(
            f"The loss is of {found}. Expected a tensor with one number, the batch's mean. To "
            "return more than the loss, override train_batch and validate_batch."
        )
    if training:
        context.state.before_backward(loss)
    return loss if fraction * scale == 1.0 else loss * (fraction * scale)


def _loss_and_prediction(
    operator: TrainingOperator, batch: Any, fraction: float
) -> tuple[torch.Tensor, Prediction | None]:
    context = operator._tune_sgd
    criterion = operator.criterion
    watch = None
    seen: list[Prediction] = []
    context.predictions = seen
    own_loss = type(operator).compute_loss is not TrainingOperator.compute_loss
    if own_loss and isinstance(criterion, default_loss.CLASS_LOSSES):
        # Whatever the user's forward pass is, a class loss is given the scores and the classes.
        watch = criterion.register_forward_pre_hook(
            lambda _, args: seen.append(Prediction(*args)) if len(args) == 2 else None
        )
    try:
        loss = _loss(operator, batch, fraction, False)
    finally:
        context.predictions = None
        if watch is not None:
            watch.remove()
    return loss, seen[0] if len(seen) == 1 else None


def _only(items: list[Any], name: str) -> Any:
    if len(items) > 1:
        raise SettingsError(
            f"There are {len(items)} {name}s, so self.{name} is ambiguous. Override compute_loss "
            f"or train_batch in a TrainingOperator, and use self.{name}s there."
        )
    return items[0]
