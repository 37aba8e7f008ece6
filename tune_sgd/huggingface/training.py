"""The training steps of a transformers trial.

A model may divide its summed loss by `num_items_in_batch`, or ignore that and take a mean, and its
signature does not say which. So each rank is given its share of that count, and its loss is then
weighted by the same share. Both kinds come out right.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch

from tune_sgd.data.splitting import LocalBatch
from tune_sgd.distributed.communicator import weigh
from tune_sgd.huggingface import internals
from tune_sgd.huggingface.loaders import Loaders
from tune_sgd.huggingface.logs import Logs
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.training.gradients import Labels
from tune_sgd.utils.wrapping import wrap


class TransformersTraining:
    """Makes the ranks' losses add up to the loss of one process with the global batch."""

    def __init__(
        self, fit: Fit[TransformersSettings], trainer: Any, loaders: Loaders, logs: Logs
    ) -> None:
        #: Whether the epoch's last batch has been trained on.
        self.is_used_up = False
        self._fit = fit
        self._trainer = trainer
        self._loaders = loaders
        self._logs = logs
        #: The batches of this step that are still to come.
        self._due: collections.deque[tuple[LocalBatch, Labels | None]] = collections.deque()
        self._loss = torch.zeros((), device=fit.comm.device)
        self._steps = 0
        wrap(trainer, "get_batch_samples", self._fetch)
        wrap(trainer, "training_step", self._step)

    def take_mean_loss(self) -> float | None:
        """Collective. The mean loss of the steps since the last call, or None if none ran."""
        total = sum(self._fit.comm.gather(self._loss.item()))
        mean = total / self._fit.comm.size / self._steps if self._steps else None
        self._loss = torch.zeros_like(self._loss)
        self._steps = 0
        return mean

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = fetch(*args, **kwargs)
        parts = [local for _ in batches if (local := self._loaders.training.take()) is not None]
        self._due = collections.deque(zip(parts, self._labels(batches, parts, items), strict=True))
        self._fit.seed_alike("between steps")
        return batches, items

    def _labels(self, batches: list[Any], parts: list[LocalBatch], items: Any) -> list[Any]:
        """Collective. For each batch, this rank's count of targets and its loss's divisor."""
        comm = self._fit.comm
        if comm.size == 1:
            return [None] * len(batches)
        own = [
            internals.count_labels(self._trainer, batch) if part.samples else 0.0
            for batch, part in zip(batches, parts, strict=True)
        ]
        by_batch = list(zip(*comm.at("the next batch").gather(own), strict=True))
        if any(None in counts for counts in by_batch):
            return [None] * len(batches)
        in_step = sum(map(sum, by_batch))
        labels = []
        for counts in by_batch:
            count = counts[comm.rank]
            divisor = in_step * count / sum(counts) if count else in_step or 1.0
            labels.append(Labels(count, None if items is None else divisor))
        return labels

    def _step(self, step: Callable[..., Any], model: Any, inputs: Any, items: Any = None) -> Any:
        fit = self._fit
        gradients = fit.gradients
        local, gradients.labels = self._due.popleft()
        if gradients.labels is not None and gradients.labels.divisor is not None:
            items = torch.tensor(gradients.labels.divisor, device=fit.comm.device)
        fit.batch = local
        gradients.no_sync = bool(self._due)
        fit.declared = fit.declared_weight(self._trainer, inputs) if fit.comm.size > 1 else None
        fit.seed_step()
        loss = step(model, inputs, items)
        fit.batch = None
        self.is_used_up = local.last
        fit.position.end_batch()
        fit.run.samples += local.total
        self._logs.samples += local.samples
        # The trainer logs the plain mean of the ranks' losses.
        loss = weigh(loss, gradients.share * fit.comm.size, out=torch.empty_like(loss))
        self._loss = self._loss + loss
        self._steps += not self._due
        return loss
