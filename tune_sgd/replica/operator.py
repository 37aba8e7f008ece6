"""The hooks through which a user changes how a replica trains."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.errors import SettingsError

if TYPE_CHECKING:
    from tune_sgd.replica.run import Run


class TrainingOperator:
    """What each replica does with its batches. Override the lowest hook that will do.

    Every rank has its own instance. Batches arrive on `device` and are never empty. The models are
    the bare modules from `model_creator`, and `backward()` averages their gradients over the ranks.
    """

    #: How a metric from a batch hook is reduced, if not by its mean. "sum", "min", "max" or "last".
    reductions: ClassVar[Mapping[str, str]] = {}
    #: What a diverged trial reports for the operator's own metrics, by name.
    worst: ClassVar[Mapping[str, float]] = {}

    #: The hyperparameters.
    config: dict[str, Any]
    #: From `loss_creator`, else `MSELoss`. `setup` may replace it.
    criterion: Any

    _tune_sgd: Run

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
        return self._tune_sgd.defaults.compute_loss(batch)

    def loss_weight(self, batch: Any) -> float | torch.Tensor:
        """What the loss of `batch` is a mean over: by default its samples.

        It weighs this rank's gradient and its `loss` metric. It must hold no collective.
        """
        return self._tune_sgd.defaults.loss_weight(batch)

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Makes one step and returns its metrics. Every rank calls it, in lockstep.

        A rank with no share of a batch gets repeated samples, which count for nothing.
        """
        return self._tune_sgd.defaults.train_batch(batch)

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Returns a batch's metrics, in eval mode and with gradients off.

        A rank with no share of a batch skips it, so this must hold no collective.
        """
        return self._tune_sgd.defaults.validate_batch(batch)

    def train_epoch(self, iterator: Iterator[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Trains on the batches of one call of `train`, and returns metrics. Runs on every rank.

        Taking the next batch ends a step: it advances `global_step` and any scheduler that is due.
        This base method is collective, and returns the metrics of all ranks, with their prefix.
        """
        return self._tune_sgd.defaults.loop(self.train_batch, iterator, info, "train_")

    def validate(self, iterator: Iterator[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Validates, and returns metrics. Runs on every rank, even one that gets no batch.

        This base method is collective, and returns the metrics of all ranks, with their prefix.
        """
        return self._tune_sgd.defaults.loop(self.validate_batch, iterator, info, "val_")

    @property
    def models(self) -> list[nn.Module]:
        """What `model_creator` returned, as a list."""
        return self._tune_sgd.parts.models

    @property
    def optimizers(self) -> list[Optimizer]:
        """What `optimizer_creator` returned, as a list."""
        return self._tune_sgd.parts.optimizers

    @property
    def schedulers(self) -> list[Any]:
        """What `scheduler_creator` returned, as a list."""
        return self._tune_sgd.parts.schedulers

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
        return self._tune_sgd.sync.scaler

    @property
    def device(self) -> torch.device:
        """Where this rank's models and batches are."""
        return self._tune_sgd.group.device

    @property
    def world_rank(self) -> int:
        """This replica's rank, from 0."""
        return self._tune_sgd.group.rank

    @property
    def world_size(self) -> int:
        """The number of replicas."""
        return self._tune_sgd.group.size

    @property
    def epoch(self) -> int:
        """The epochs completed."""
        return self._tune_sgd.position.epoch

    @property
    def global_step(self) -> int:
        """The steps completed."""
        return self._tune_sgd.position.global_step


def overrides(kind: type[TrainingOperator], *hooks: str) -> bool:
    return any(getattr(kind, hook) is not getattr(TrainingOperator, hook) for hook in hooks)


def _only(items: list[Any], name: str) -> Any:
    if len(items) > 1:
        raise SettingsError(
            f"There are {len(items)} {name}s, so self.{name} is ambiguous. Override compute_loss "
            f"or train_batch in a TrainingOperator, and use self.{name}s there."
        )
    return items[0]
