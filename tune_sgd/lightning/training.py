"""The training steps of a Lightning trial."""

from collections.abc import Callable
from typing import Any

import torch

from tune_sgd.errors import warn
from tune_sgd.lightning.internals import TrainerInternals
from tune_sgd.lightning.logs import Logs, RankWeight
from tune_sgd.lightning.metric_objects import metrics_in, undoing_updates
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.framework.feeds import Place, TrainingFeed, source_of
from tune_sgd.runners.framework.fit import Fit


class LightningTraining:
    """Cuts the training batches, weighs their losses, and merges what they log."""

    def __init__(self, fit: Fit[LightningSettings], trainer: Any, loops: TrainerInternals) -> None:
        self.feeds: list[TrainingFeed] = []
        #: The samples that this rank has trained on in this epoch.
        self.epoch_samples = 0
        self._fit = fit
        self._trainer = trainer
        self._loops = loops
        self._logs = Logs(fit.comm, loops.route_logs(True, self._log))
        #: Each loss of this batch as [value], and after its backward pass as [value, share].
        self._losses: list[list[float]] = []
        self._undo_padding: Callable[[], None] | None = None
        self._has_warned = False

    def feed(self, loader: Any, index: int) -> TrainingFeed:
        fit = self._fit
        models = [self._trainer.lightning_module]
        sharded = fit.run.training_loader(source_of(loader, "training"), fit.seed + index, models)
        fit.places += [Place(fit.position.epoch) for _ in range(len(fit.places), index + 1)]
        # The feed seeds each step, since the hooks that move and augment a batch run before ours.
        self.feeds[index:] = [
            TrainingFeed(loader, sharded, fit.places[index], fit.comm, fit.seed_step)
        ]
        return self.feeds[index]

    def begin_batch(self, batch: Any) -> None:
        fit = self._fit
        module = self._trainer.lightning_module
        first, *others = [local for feed in self.feeds if (local := feed.take()) is not None]
        fit.batch = first
        self._losses = []
        fit.declared = fit.declared_weight(module, batch) if fit.comm.size > 1 else None
        fit.run.samples += first.total
        self.epoch_samples += first.samples
        if not first.samples:
            metrics = metrics_in(module, self._trainer.callbacks)
            self._undo_padding = undoing_updates(metrics.values())
        is_uneven = any(each.samples * first.total != first.samples * each.total for each in others)
        if is_uneven and not (self._has_warned or fit.comm.rank):
            self._has_warned = True
            warn(
                "The training loaders' batches are cut among the ranks in different proportions, "
                "so this step's gradient is slightly off. Give each drop_last=True, and a batch "
                "size that the worker count divides."
            )

    def on_loss(self, loss: torch.Tensor) -> None:
        """Records a loss just before its backward pass, to recognize it if it is logged."""
        if self._fit.comm.size > 1 and loss.numel() == 1:
            self._note_share()
            is_automatic = self._trainer.lightning_module.automatic_optimization
            scale = self._trainer.accumulate_grad_batches if is_automatic else 1
            self._losses.append([loss.item() * scale])

    def flush_batch(self) -> None:
        """Collective. Merges what the ranks have logged for the current batch."""
        if (batch := self._fit.batch) is not None:
            self._note_share()
            losses = tuple((loss, share) for loss, share in self._losses)
            self._logs.flush(RankWeight(batch.samples, losses), batch.total)

    def flush_epoch(self) -> None:
        """Collective. Merges what the ranks have logged in the hooks at the epoch's end."""
        self._logs.flush(RankWeight(self.epoch_samples))

    def end_batch(self) -> None:
        fit = self._fit
        if self._undo_padding is not None:
            self._undo_padding()
            self._undo_padding = None
        fit.batch = None
        fit.declared = None
        fit.position.end_batch()
        fit.position.global_step = self._trainer.global_step
        fit.gradients.end_step()

    def end_epoch(self) -> None:
        self.epoch_samples = 0
        self._fit.batch = None
        self._fit.position.global_step = self._trainer.global_step
        self._fit.position.end_epoch()
        for feed in self.feeds:
            feed.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Collective. The running totals of this epoch's logged values."""
        totals = self._loops.running_totals()
        options = {key: dict(self._logs.options[key]) for key in totals}
        for each in options.values():
            each["reduce_fx"] = getattr(each["reduce_fx"], "__name__", each["reduce_fx"])
        samples = self._fit.comm.gather(self.epoch_samples)
        return {"totals": totals, "options": options, "samples": samples}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Resumes in the middle of an epoch. The loaders must exist by now."""
        comm = self._fit.comm
        for (hook, name), (value, _) in saved["totals"].items():
            self._logs.emit(hook, name, value, saved["options"][hook, name], 1)
        self._loops.set_running_totals(saved["totals"])
        if len(saved["samples"]) == comm.size:
            self.epoch_samples = saved["samples"][comm.rank]
        # The position counts samples, so that the batch size may change. Lightning counts batches.
        if len(self.feeds) == 1 and (left := self.feeds[0].batches_left()) is not None:
            self._loops.set_batches_done(max(0, len(self.feeds[0]) - left))

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._logs.log(hook, name, value, -1, **options)

    def _note_share(self) -> None:
        """Adds its share to the last recorded loss, whose backward pass is over by now."""
        if self._losses and len(self._losses[-1]) == 1:
            self._losses[-1].append(self._fit.gradients.share)
