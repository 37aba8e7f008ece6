"""Collecting the metrics of a loop's batches without waiting for the device at each one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.metrics import REDUCTIONS, Total, declared, is_number, plain

_MOST_PENDING = 2048
LOSS_KEYS = ("loss", "train_loss", "val_loss")


class Tally:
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

    def add(
        self, metrics: Mapping[str, Any], samples: int, weights: Mapping[str, Any], batch: int
    ) -> None:
        """`weights` names the metrics that are a mean over something other than the samples."""
        for key, value in metrics.items():
            if isinstance(value, torch.Tensor):
                # Copied, in case the operator goes on to change it in place.
                value = value.detach().clone()
            self._pending.append((key, value, weights.get(key, samples), batch))
        if len(self._pending) >= _MOST_PENDING:
            self._fold()

    def totals(self) -> dict[str, Total]:
        self._fold()
        return self._totals

    def _fold(self) -> None:
        for key, value, weight, batch in self._pending:
            value = value.item() if getattr(value, "shape", None) == (1,) else plain(value)
            if self._skip_overflows and key in LOSS_KEYS and is_number(value):
                weight = weight if math.isfinite(value) else 0
            if key not in self._totals:
                full_name = key if key.startswith(self._prefix) else self._prefix + key
                self._totals[key] = Total(declared(self._reductions, full_name, "mean"))
            self._totals[key].add(value, float(weight), batch)
        self._pending = []
