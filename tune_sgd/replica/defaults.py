"""What the hooks of `TrainingOperator` do unless they are overridden."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.metrics import merge_totals, prefixed
from tune_sgd.replica import default_loss
from tune_sgd.replica.batches import count_samples, slice_batch
from tune_sgd.replica.data.pieces import even_parts
from tune_sgd.replica.operator import overrides
from tune_sgd.replica.tally import Tally

if TYPE_CHECKING:
    from tune_sgd.replica.run import Run


class Defaults:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._operator = operator = run.operator
        #: The stand-in for a missing loss, to tell it from one that the user chose.
        self.fallback_criterion = torch.nn.MSELoss()
        #: Whether a step went through `train_batch`, the only one that honours micro_batch_size.
        self.stepped = False
        self._own_weight = overrides(type(operator), "loss_weight")
        self._own_loss = overrides(type(operator), "compute_loss")
        self._own_steps = overrides(type(operator), "train_batch", "train_epoch")
        #: The answers behind the last accuracy, which are tokens if the targets are sequences.
        self._answers: Any = None
        self._predictions: list[default_loss.Prediction] | None = None

    def weighing(
        self, batch: Any, whole_data: Any = None
    ) -> Literal["samples", "checked", "shared"]:
        """How the ranks learn each other's loss weights, for batches like this one.

        "samples": they are the counts of samples, which all know. "shared": by a round trip in each
        step. "checked": they are taken for the counts, and each rank checks its own.
        `whole_data` is all the samples as one batch, if they are at hand.
        """
        if not self._weighs_targets(batch):
            return "shared" if self._own_weight else "samples"
        if self._own_weight or default_loss.is_uneven_by_design(self._operator.criterion, batch):
            return "shared"
        if whole_data is None:
            return "shared" if self._run.group.backend == "shm" else "checked"
        if default_loss.has_ignored_targets(whole_data):
            return "shared"
        # An operator's own step or loop may change the data after this search.
        return "checked" if self._own_steps else "samples"

    def loss_weight(self, batch: Any) -> float | torch.Tensor:
        if self._weighs_targets(batch):
            return default_loss.target_weight(self._operator.criterion, batch)
        return self._size_of(batch)

    def weight_of(self, batch: Any) -> float:
        weight = self._operator.loss_weight(batch)
        try:
            number = float(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise SettingsError(f"loss_weight returned {weight!r}. Expected one number, 0 or more.")
        return number

    def compute_loss(self, batch: Any) -> torch.Tensor:
        criterion = self._operator.criterion
        is_cut = self._run.group.size > 1 or self._run.settings.micro_batch_size
        if is_cut and getattr(criterion, "reduction", None) == "sum":
            raise SettingsError(
                "The loss has reduction='sum', but the parts of a batch are averaged, so its "
                "gradient would change with the worker count. Use reduction='mean'."
            )
        given = criterion is not self.fallback_criterion
        loss, prediction = default_loss.forward(self._operator.model, criterion, given, batch)
        if self._predictions is not None:
            self._predictions[:] = [prediction]
        return loss  # type: ignore[no-any-return]

    def train_batch(self, batch: Any) -> dict[str, Any]:
        self.stepped = True
        return {"loss": self._run.sync.managed_step(self._learn, batch)}

    def validate_batch(self, batch: Any) -> dict[str, Any]:
        total: Any = 0.0
        counts = []
        for part, fraction in self._micro_batches(batch):
            loss, prediction = self._loss_and_prediction(part, fraction)
            total = total + loss if fraction else total
            counts.append(
                prediction and default_loss.count_correct(prediction, self._operator.criterion)
            )
        metrics = {"loss": total}
        if all(counts):
            right, answers = (sum(column) for column in zip(*counts, strict=True))
            metrics["accuracy"] = torch.as_tensor(right).double() / answers
            self._answers = answers
        return metrics

    def loop(
        self,
        hook: Callable[[Any, dict[str, Any]], Any],
        iterator: Iterator[Any],
        info: dict[str, Any],
        prefix: str,
    ) -> dict[str, Any]:
        run = self._run
        skip_overflows = prefix == "train_" and run.sync.scales_loss
        tally = Tally(self._operator.reductions, prefix, skip_overflows)
        for count, batch in enumerate(iterator):
            step, self._answers = run.step, None
            metrics = hook(
                batch, {**info, "batch_idx": step.index, "global_step": run.position.global_step}
            )
            metrics = checked_metrics(metrics, hook.__name__)
            if step.samples:
                order = count if prefix == "train_" else step.index
                tally.add(metrics, order, step.samples, step.weight, self._answers)
        return prefixed(merge_totals(run.group.gather(tally.totals())), prefix)

    def _learn(self, batch: Any) -> torch.Tensor:
        """Adds up the gradients of a batch's parts, and returns its loss."""
        sync = self._run.sync
        if self._run.settings.micro_batch_size is None:
            sync.backward(loss := self._loss(batch, 1.0))
            return loss.detach()
        parts = self._micro_batches(batch)
        # A part that weighs nothing has no mean. One is kept, so that the rank still exchanges.
        parts = [part for part in parts if part[1]] or [(parts[0][0], 1.0)]
        total: Any = 0.0
        for index, (part, fraction) in enumerate(parts):
            loss = self._loss(part, fraction)
            sync.backward(loss, last=index == len(parts) - 1)
            total = total + loss.detach()
        return total  # type: ignore[no-any-return]

    def _weighs_targets(self, batch: Any) -> bool:
        return not self._own_loss and default_loss.weighs_targets(self._operator.criterion, batch)

    def _size_of(self, batch: Any) -> int:
        step = self._run.step
        return step.size if batch is step.batch else count_samples(batch)

    def _micro_batches(self, batch: Any) -> list[tuple[Any, float]]:
        """The parts to forward one by one, each with its fraction of the loss."""
        most = self._run.settings.micro_batch_size
        if most is None or (size := self._size_of(batch)) <= most:
            return [(batch, 1.0)]
        count = math.ceil(size / most)
        if self._run.buffers.has_batch_norm:
            count = min(count, size // 2)
        ranges = even_parts(size, count)
        parts = [slice_batch(batch, each, size) for each in ranges]
        by_samples = self.weighing(batch) == "samples"
        weights = [
            len(each) if by_samples else self.weight_of(part)
            for each, part in zip(ranges, parts, strict=True)
        ]
        total = sum(weights) or 1.0
        return [(part, weight / total) for part, weight in zip(parts, weights, strict=True)]

    def _loss(self, batch: Any, fraction: float) -> torch.Tensor:
        with self._run.timeline.span("forward"):
            loss = self._operator.compute_loss(batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
            raise SettingsError(
                f"The loss is of {found}. Expected a tensor with one number, the batch's mean. To "
                "return more than the loss, override train_batch and validate_batch."
            )
        return loss if fraction == 1.0 else loss * fraction

    def _loss_and_prediction(
        self, batch: Any, fraction: float
    ) -> tuple[torch.Tensor, default_loss.Prediction | None]:
        criterion = self._operator.criterion
        self._predictions = seen = []
        watch = None
        if self._own_loss and isinstance(criterion, default_loss.CLASS_LOSSES):
            # Whatever the user's forward pass is, a class loss is given the scores and the classes.
            watch = criterion.register_forward_pre_hook(
                lambda _, args: (
                    seen.append(default_loss.Prediction(*args)) if len(args) == 2 else None
                )
            )
        try:
            loss = self._loss(batch, fraction)
        finally:
            self._predictions = None
            if watch is not None:
                watch.remove()
        return loss, seen[0] if len(seen) == 1 else None


def checked_metrics(metrics: Any, hook: str) -> Mapping[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(key, str) for key in metrics):
        raise SettingsError(
            f"{hook} returned a {type(metrics).__name__}. Expected a dict of metrics by name, "
            "such as {'loss': loss}."
        )
    return metrics
