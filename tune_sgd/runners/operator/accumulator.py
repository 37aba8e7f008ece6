"""Collecting the metrics of a loop's batches without waiting for the device at each one."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.loss_weights import checked_weight
from tune_sgd.utils.metrics import REDUCTIONS, Total, declared, flat_items, is_number, plain

_MOST_PENDING = 2048
_LOSS_KEYS = ("loss", "train_loss", "val_loss")


class _Kept(NamedTuple):
    place: int
    kind: type


class MetricAccumulator:
    """One rank's running totals. Values stay on the device until many can be read at once."""

    def __init__(self, reductions: Mapping[str, str], prefix: str, skip_overflows: bool) -> None:
        """`skip_overflows` leaves out losses that are not finite, as a loss scaler does."""
        for key, reduction in reductions.items():
            if reduction not in REDUCTIONS:
                raise SettingsError(
                    f"reductions has {key!r}: {reduction!r}. Choose one of {REDUCTIONS}."
                )
        self._reductions = reductions
        self._prefix = prefix
        self._skip_overflows = skip_overflows
        self._totals: dict[str, Total] = {}
        self._pending: list[tuple[str, Any, Any, int]] = []
        self._buffer: torch.Tensor | None = None
        self._used = 0

    def add(
        self, metrics: Mapping[str, Any], batch: int, samples: int, loss_weight: Any, answers: Any
    ) -> None:
        """Weighs a loss by `loss_weight`, an accuracy by any `answers`, the rest by `samples`."""
        for key, value in flat_items(metrics):
            if value is None:
                continue
            weight = loss_weight if key in _LOSS_KEYS else samples
            if isinstance(weight, torch.Tensor):
                weight = self._keep(weight.reshape(()))
            if key == "accuracy" and answers is not None:
                weight = self._keep(answers)
            self._pending.append((key, self._keep(value), weight, batch))
            if len(self._pending) == _MOST_PENDING:
                self._fold()

    def totals(self) -> dict[str, Total]:
        self._fold()
        return self._totals

    def _keep(self, value: Any) -> Any:
        """A copy, in case the operator goes on to change the value in place."""
        if not isinstance(value, torch.Tensor):
            return plain(value)
        if value.numel() != 1 or value.dtype == torch.bool:
            return value.detach().clone()
        if value.is_cpu and not value.is_complex():
            return value.item()
        # In one buffer: thousands of tiny tensors would pin the freed gradients between them.
        if self._buffer is None:
            self._buffer = torch.empty(2 * _MOST_PENDING, dtype=torch.float64, device=value.device)
        self._buffer[self._used] = value.detach()
        self._used += 1
        return _Kept(self._used - 1, float if value.is_floating_point() else int)

    def _fold(self) -> None:
        numbers = [] if self._buffer is None else self._buffer[: self._used].tolist()

        def read(kept: Any) -> Any:
            return kept.kind(numbers[kept.place]) if isinstance(kept, _Kept) else plain(kept)

        for key, value, weight, batch in self._pending:
            value = read(value)
            weight = checked_weight(read(weight))
            if self._skip_overflows and key in _LOSS_KEYS and is_number(value):
                weight = weight if math.isfinite(value) else 0
            if key not in self._totals:
                name = key[0] if isinstance(key, tuple) else key
                full_name = name if name.startswith(self._prefix) else self._prefix + name
                self._totals[key] = Total(declared(self._reductions, full_name, "mean"), key=name)
            self._totals[key].add(value, weight, batch)
        self._pending = []
        self._used = 0
