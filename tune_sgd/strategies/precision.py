"""Mixed precision: autocast, and loss scaling under fp16."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from tune_sgd.errors import SettingsError

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()


class _Scaler(torch.amp.GradScaler):
    #: True inside `step`, to tell the scaler's call of `optimizer.step()` from the user's.
    stepping = False

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        self.stepping = True
        try:
            return super().step(optimizer, *args, **kwargs)
        finally:
            self.stepping = False


class Precision:
    """The autocast context and the loss scaler for one value of the setting `precision`."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.scaler = _Scaler(device.type, enabled=name == "fp16")
        self.scales_loss = self.scaler.is_enabled()
        self._device_type = device.type
        self._half_type = _HALF_TYPES.get(name)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._half_type is None:
            return _NOTHING
        # No cache: one block spans many updates, and each would make the cached casts stale.
        return torch.autocast(self._device_type, self._half_type, enabled, cache_enabled=False)

    def step(self, optimizers: Sequence[Optimizer]) -> None:
        """Steps the optimizers. Under fp16, one whose gradients overflowed is skipped."""
        if not self.scales_loss:
            for optimizer in optimizers:
                optimizer.step()
        elif optimizers:
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()

    def check_user_step(self) -> None:
        if self.scales_loss and not self.scaler.stepping:
            raise SettingsError(
                "precision='fp16' needs loss scaling, but the operator called optimizer.step() "
                "itself. Use self.scaler.scale(loss).backward(), self.scaler.step(optimizer) and "
                "self.scaler.update(), or override only compute_loss."
            )
