"""The training steps of a Lightning trial."""

from collections.abc import Callable
from typing import Any

import torch

from tune_sgd.errors import SettingsError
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
        #: The values of this batch's losses, each with its share. See `RankWeight`.
        self._losses: list[tuple[float, float]] = []
        #: The last loss and its value, until its backward pass has given it a share.
        self._pending: tuple[torch.Tensor, float] | None = None
        self._undo_padding: Callable[[], None] | None = None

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
        if is_uneven:
            raise SettingsError(
                "The training loaders' batches are cut among the ranks in different proportions, "
                "so no weighting gives this step's gradient. Give each drop_last=True, and a batch "
                "size that the worker count divides."
            )

    def on_loss(self, loss: torch.Tensor) -> None:
        """Records a loss just before its backward pass, to recognize it if it is logged."""
        if self._fit.comm.size > 1 and loss.numel() == 1:
            self._note_share()
            self._pending = loss.detach(), loss.item()

    def whole_loss(self, closure: Callable[[], Any]) -> Any:
        """Collective. Runs an optimizer's closure, whose loss a line search needs of all ranks."""
        loss = closure()
        is_tensor = torch.is_tensor(loss) and loss.numel() == 1
        if not (is_tensor or isinstance(loss, float)):
            return loss
        share = self._fit.gradients.share
        own = (loss.item() if is_tensor else loss) * share if share else 0.0
        total = sum(self._fit.comm.at("an optimizer's closure").gather(own))
        return torch.full_like(loss, total) if is_tensor else total

    def flush_batch(self) -> None:
        """Collective. Merges what the ranks have logged for the current batch."""
        if (batch := self._fit.batch) is not None:
            self._note_share()
            self._logs.flush(RankWeight(batch.samples, tuple(self._losses)), batch.total)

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
        if self._pending is None:
            return
        loss, own = self._pending
        self._pending = None
        is_automatic = self._trainer.lightning_module.automatic_optimization
        scale = self._trainer.accumulate_grad_batches if is_automatic else 1
        # The pass has overwritten the tensor with the whole batch's loss, which may be logged too.
        for value in (own, loss.item()):
            self._losses.append((value * scale, self._fit.gradients.share))
