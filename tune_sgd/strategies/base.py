"""`Strategy`: backward, unscale, clip and update on one replica. Subclasses add the exchange."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.checkpoint import weights
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies.clipping import clip, clip_inside_step
from tune_sgd.strategies.precision import Precision
from tune_sgd.strategies.replication import Buffers, replicate
from tune_sgd.timeline import Timeline

Models = Sequence[nn.Module]


class Strategy:
    """Sets up the models, turns losses into updates, and saves and loads what they change.

    This class serves a lone replica. The default operator uses `managed_step` and `backward`. An
    operator with its own step calls `loss.backward()` and `optimizer.step()`, and hooks on the
    models and optimizers keep the settings in force.
    """

    def __init__(
        self, models: Models, comm: Communicator, settings: StrategySettings, timeline: Timeline
    ) -> None:
        self.models = list(models)
        self.optimizers: list[Optimizer] = []
        self.comm = comm
        self.settings = settings
        self.timeline = timeline
        self.precision = Precision(settings.precision, comm.device)
        #: How much this rank's gradient counts in the current step.
        self.share = 1.0
        #: True from `begin_step` to `end_step`.
        self.in_step = False
        #: True inside `managed_step`, where the hooks for the user's own steps stand aside.
        self.managing = False
        self.has_managed = False
        self.operator_name = "the user's code"

    def set_up_models(self) -> None:
        """Collective. Places the models, before any optimizer is built on their parameters."""
        replicate(self.models, self.comm)

    def set_up_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.buffers = Buffers(self.models)
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._before_optimizer_step)

    def watch_user_steps(self, operator_name: str, micro_batches: bool) -> None:
        """Prepares for an operator that may call `backward()` itself."""
        self.operator_name = operator_name

    def attach(self, comm: Communicator) -> None:
        """Goes on in a new group of the same ranks."""
        self.comm = comm

    def detach(self) -> None:
        """Lets go of the torch.distributed group, so that destroying it closes its sockets."""

    def begin_step(self, share: float) -> None:
        self.share = share
        self.in_step = True

    def end_step(self) -> None:
        self.in_step = False

    def managed_step(self, learn: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """Clears the gradients, has `learn(*args)` call `backward`, and updates the weights.

        Returns the loss from `learn`.
        """
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        self.managing = self.has_managed = True
        try:
            loss = learn(*args)
            with self.precision.autocast(False):
                self._update()
            return loss
        finally:
            self.managing = False

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        """Adds the gradient of `loss`. Only the `last` of a step may start an exchange."""
        precision = self.precision
        with self.timeline.span("backward"), precision.autocast(False):
            (precision.scaler.scale(loss) if precision.scales_loss else loss).backward()

    def model_states(self, wanted: bool) -> list[dict[str, Any]]:
        """Call it on every rank. Where it is `wanted`, it gives each whole `state_dict()`."""
        return [weights.weights_of(model) for model in self.models if wanted]

    def check_model_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        weights.check_weights(self.models, states)

    def load_model_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        weights.load_weights(self.models, states)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each optimizer's `state_dict()`. Call it on every rank; rank 0 gets the whole state."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def _update(self) -> None:
        with self.timeline.span("update"):
            optimizers = list(filter(_has_gradients, self.optimizers))
            if self.settings.max_grad_norm is not None:
                for optimizer in optimizers:
                    self.precision.scaler.unscale_(optimizer)
                clip(optimizers, self.settings.max_grad_norm)
            self.precision.step(optimizers)

    def _before_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.managing:
            self.precision.check_user_step()
            if self.settings.max_grad_norm is not None:
                clip_inside_step(optimizer, self.settings.max_grad_norm)


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return True
    return False


def unused_parameters_error(models: Sequence[nn.Module]) -> SettingsError:
    named = (pair for model in models for pair in model.named_parameters())
    names = [name for name, p in named if p.requires_grad and p.grad is None]
    return SettingsError(
        f"Some parameters got no gradient in this step ({', '.join(names[:5])}), so the ranks "
        "cannot average them. Set find_unused_parameters=True, or freeze them with "
        "requires_grad_(False)."
    )
