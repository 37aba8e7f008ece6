"""A step on one replica: backward, unscale, clip, update. The strategies add the exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.errors import SettingsError
from tune_sgd.settings import StepSettings
from tune_sgd.sync.group import Group
from tune_sgd.timeline import Timeline

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()


class _Scaler(torch.amp.GradScaler):
    """Knows when it is the one that steps an optimizer."""

    stepping = False

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        self.stepping = True
        try:
            return super().step(optimizer, *args, **kwargs)
        finally:
            self.stepping = False


class Sync:
    """Turns losses into updates. This class serves a lone replica, which exchanges nothing.

    The default operator uses `managed_step` and `backward`. An operator with a step of its own
    calls `loss.backward()` and `optimizer.step()` itself, and hooks keep the settings in force.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        group: Group,
        settings: StepSettings,
        timeline: Timeline,
    ) -> None:
        self.models = models
        self.optimizers = optimizers
        self.group = group
        self.settings = settings
        self.timeline = timeline
        self.scaler = _Scaler(group.device.type, enabled=settings.precision == "fp16")
        self.scales_loss = self.scaler.is_enabled()
        self._half_type = _HALF_TYPES.get(settings.precision)
        #: How much this rank's gradient counts in the current step.
        self.share = 1.0
        self.operator_name = "code of the user's"
        #: True from `begin_step` to `end_step`.
        self.training = False
        #: True inside `managed_step`, where the gradients are not the user's business.
        self.managing = False
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._before_optimizer_step)

    def attach(self, group: Group) -> None:
        """Goes on in a new group of the same ranks."""
        self.group = group

    def detach(self) -> None:
        """Lets go of the torch.distributed group, so that destroying it closes its sockets."""

    def watch_user_steps(self, operator_name: str) -> None:
        """Prepares for an operator that may call `backward()` itself."""
        self.operator_name = operator_name

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._half_type is None:
            return _NOTHING
        # One block spans many updates, after each of which cached casts would be stale.
        return torch.autocast(self.group.device.type, self._half_type, enabled, cache_enabled=False)

    def begin_step(self, share: float) -> None:
        self.share = share
        self.training = True

    def end_step(self) -> None:
        self.training = False

    def managed_step(self, learn: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """Clears the gradients, has `learn(*args)` call `backward`, and updates the weights.

        Returns the loss from `learn`.
        """
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        self.managing = True
        try:
            loss = learn(*args)
            with self.autocast(False):
                self._update()
            return loss
        finally:
            self.managing = False

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        """Adds the gradient of `loss`. Only the `last` of a step may start an exchange."""
        with self.timeline.span("backward"), self.autocast(False):
            (self.scaler.scale(loss) if self.scales_loss else loss).backward()

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each optimizer's `state_dict()`. Call it on every rank; rank 0 gets the whole state."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def _update(self) -> None:
        with self.timeline.span("update"):
            served = list(filter(_has_gradients, self.optimizers))
            if self.settings.max_grad_norm is not None:
                for optimizer in served:
                    self.scaler.unscale_(optimizer)
                self._clip(served)
            self._step(served)

    def _step(self, optimizers: Sequence[Optimizer]) -> None:
        if not self.scales_loss:
            for optimizer in optimizers:
                optimizer.step()
        elif optimizers:
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()

    def _clip(self, optimizers: Sequence[Optimizer], scale: float = 1.0) -> None:
        assert self.settings.max_grad_norm is not None
        parameters = dict.fromkeys(p for optimizer in optimizers for p in parameters_of(optimizer))
        nn.utils.clip_grad_norm_(parameters, self.settings.max_grad_norm * scale)

    def _before_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.managing:
            return
        if self.scales_loss and not self.scaler.stepping:
            raise SettingsError(
                "precision='fp16' needs loss scaling, but the operator called optimizer.step() "
                "itself. Use self.scaler.scale(loss).backward(), self.scaler.step(optimizer) and "
                "self.scaler.update(), or override only compute_loss."
            )
        if self.settings.max_grad_norm is not None:
            # A fused optimizer unscales inside its step, so its gradients are still scaled.
            scale = getattr(optimizer, "grad_scale", None)
            self._clip([optimizer], 1.0 if scale is None else float(scale))


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return True
    return False


def unused_parameters_error(models: Sequence[nn.Module]) -> SettingsError:
    names = [
        name
        for model in models
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ]
    return SettingsError(
        f"Some parameters got no gradient in this step ({', '.join(names[:5])}), so the ranks "
        "cannot average them. Set find_unused_parameters=True, or freeze them with "
        "requires_grad_(False)."
    )
