"""All use of the private names of Lightning and torchmetrics. `check` says if one is gone."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torchmetrics import Metric, SumMetric

from tune_sgd.errors import SettingsError
from tune_sgd.utils.wrapping import (
    after,
    before,
    replaced,
    require_names,
    skip_once,
    wrap,
)

#: The name of the barrier that Lightning calls once the `setup` hooks have run.
BARRIER_AFTER_SETUP = "post_setup"
_TESTED = "2.6"
#: Attributes by their owner in a Trainer. Properties are looked up on the class, so as not to run.
_NAMES = {
    "fit_loop": "run setup_data on_run_start on_run_end on_advance_start on_advance_end "
    "on_iteration_done __class__.done _combined_loader __class__._should_reload_train_dl "
    "_last_train_dl_reload_epoch epoch_progress.current.completed",
    "fit_loop.epoch_loop": "reset on_advance_end batch_progress.current _results.log "
    "_broadcast_sigterm_tensor automatic_optimization manual_optimization __class__.done",
    "fit_loop.epoch_loop.val_loop": "run setup_data _evaluation_step _store_dataloader_outputs "
    "_results _combined_loader __class__._is_sequential _max_batches on_run_end "
    "__class__._should_reload_val_dl _last_val_dl_reload_epoch",
    "_logger_connector": "on_batch_end on_epoch_end teardown _callback_metrics _first_loop_iter",
    "_data_connector": "prepare_data",
}
_Action = Callable[[], object]


def check(trainer: Any, package: ModuleType) -> None:
    paths = [f"{owner}.{name}" for owner, names in _NAMES.items() for name in names.split()]
    require_names(trainer, paths, package.__name__.partition(".")[0], _TESTED)
    require_names(SumMetric(), ["_forward_cache"], "torchmetrics", tested="1.9")


def missed_barrier_error() -> SettingsError:
    return SettingsError(
        f"This Lightning differs from what tune_sgd expects: it has no {BARRIER_AFTER_SETUP!r} "
        f"barrier, at which a trial is seeded. Upgrade tune_sgd, or install lightning {_TESTED}."
    )


def bare(module: Any) -> Any:
    """The module inside what `torch.compile` returned."""
    return getattr(module, "_orig_mod", module)


def step_value(metric: Metric) -> torch.Tensor | None:
    """A torchmetrics object's value for the last batch, if that is one number."""
    value = metric._forward_cache
    return value if torch.is_tensor(value) and value.numel() == 1 else None


def set_step_value(metric: Metric, value: torch.Tensor) -> None:
    metric._forward_cache = value  # type: ignore[assignment]


def can_rewind(pruning: Any) -> bool:
    """Whether a ModelPruning has kept the first weights, for its lottery ticket."""
    require_names(pruning, ["_original_layers"], type(pruning).__module__.split(".")[0], _TESTED)
    return pruning._original_layers is not None


class TrainerInternals:
    """Hooks into a Trainer's loops where no public hook exists, as after plateau schedulers."""

    def __init__(self, trainer: Any) -> None:
        self._epochs = trainer.fit_loop
        self._batches = self._epochs.epoch_loop
        self._validation = self._batches.val_loop
        self._logging = trainer._logger_connector
        self._trainer = trainer

    @property
    def is_epoch_over(self) -> bool:
        return bool(self._batches.done)

    @property
    def is_fit_over(self) -> bool:
        return bool(self._epochs.done)

    def replace_prepare_data(self, action: _Action) -> None:
        self._trainer._data_connector.prepare_data = action

    def skip_sigterm_broadcast(self) -> None:
        """Saves a round trip in each batch. The fit's thread gets no signals to broadcast."""
        self._batches._broadcast_sigterm_tensor = lambda: None

    def keep_metrics_on_device(self) -> None:
        """At the end of `fit`, Lightning would copy them, and old values would pass for new."""
        self._logging.teardown = lambda: None

    def around_loader_hooks(self, context: Callable[[str], AbstractContextManager[None]]) -> None:
        """`context(role)` is entered wherever Lightning may ask for new loaders."""
        _around(self._epochs, "setup_data", functools.partial(context, "training"))
        _around(self._validation, "setup_data", functools.partial(context, "validation"))

    def needs_loaders(self, role: str) -> bool:
        if role == "training":
            return self._epochs._combined_loader is None or self._epochs._should_reload_train_dl
        loop = self._validation
        is_due = loop._combined_loader is None or loop._should_reload_val_dl
        return bool(is_due and self._trainer.enable_validation)

    def reload(self, role: str) -> None:
        loop = self._epochs if role == "training" else self._validation
        loop._combined_loader = None
        loop.setup_data()

    def reload_epochs(self) -> tuple[float, float]:
        """From where `reload_dataloaders_every_n_epochs` counts. Lightning does not save it."""
        return self._epochs._last_train_dl_reload_epoch, self._validation._last_val_dl_reload_epoch

    def set_reload_epochs(self, epochs: tuple[float, float]) -> None:
        self._epochs._last_train_dl_reload_epoch = epochs[0]
        self._validation._last_val_dl_reload_epoch = epochs[1]

    def at_epoch(self, epoch: int) -> AbstractContextManager[None]:
        """Inside it, `current_epoch` is `epoch`."""
        return replaced(self._epochs.epoch_progress.current, "completed", epoch)

    def at_start(self, action: _Action) -> None:
        """Calls `action` after `on_train_start`, or in its place if nothing is left to train."""
        once = functools.cache(action)
        after(self._epochs, "on_run_start", once)
        after(self._epochs, "run", once)

    def after_batch(self, action: _Action) -> None:
        """Calls `action` after each training batch, its schedulers and any validation."""
        after(self._batches, "on_advance_end", action)

    def before_epoch(self, action: _Action) -> None:
        before(self._epochs, "on_advance_start", action)

    def after_epoch(self, action: _Action) -> None:
        after(self._epochs, "on_advance_end", action)

    def at_end(self, action: _Action) -> None:
        """Calls `action` after `on_train_end`."""
        after(self._epochs, "on_run_end", action)

    def validate(self) -> None:
        self._trainer.validating = True
        self._validation.run()
        self._trainer.training = True

    def resume_plainly(self, is_inside_epoch: bool) -> None:
        """Stops Lightning from repeating hooks on a resume, as it would going by its counters."""

        def forget_restart() -> None:
            optimization = self._batches.automatic_optimization, self._batches.manual_optimization
            for loop in (self._epochs, self._batches, self._validation, *optimization):
                loop.on_iteration_done()

        before(self._epochs, "run", forget_restart)
        if is_inside_epoch:
            skip_once(self._epochs, "on_advance_start")
            skip_once(self._batches, "reset")

    def set_batches_done(self, count: int) -> None:
        tracker = self._batches.batch_progress.current
        for counter in ("ready", "started", "processed", "completed"):
            setattr(tracker, counter, count)

    def around_validation(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        _around(self._validation, "run", context)

    def around_validation_batch(self, around: Callable[..., None]) -> None:
        """`around(step, batch, batch_idx, dataloader_idx, ...)` may leave out the step."""
        wrap(self._validation, "_evaluation_step", around)

    def after_validation_loader(self, action: _Action) -> None:
        """Calls `action` after each validation loader, before Lightning reads what was logged."""
        before(self._validation, "_store_dataloader_outputs", action)

    def after_validation_batches(self, action: _Action) -> None:
        """Calls `action` after the last loader, before hooks such as `on_validation_epoch_end`."""
        before(self._validation, "on_run_end", action)

    def validation_plan(self) -> list[float]:
        """The most batches to read of each loader. Empty if several are read at once."""
        self._validation.setup_data()
        combined = self._validation._combined_loader
        if combined is None or not self._validation._is_sequential:
            return []
        return list(self._validation.max_batches)

    def route_logs(self, training: bool, log: Callable[..., None]) -> Callable[..., None]:
        """Sends `self.log`'s calls to `log`, and returns the method that took them so far."""
        results = (self._batches if training else self._validation)._results
        original = results.log
        results.log = torch.compiler.disable(log)
        return original  # type: ignore[no-any-return]

    def before_reading_logs(self, of_batch: _Action, of_epoch: _Action) -> None:
        before(self._logging, "on_batch_end", of_batch)
        before(self._logging, "on_epoch_end", of_epoch)

    def callback_metrics(self) -> dict[str, Any]:
        """The callback metrics so far. The public property would also compute pending ones."""
        return self._logging._callback_metrics  # type: ignore[no-any-return]

    def running_totals(self) -> dict[tuple[str, str], Any]:
        """The sum and the sample count of each `on_epoch` training value, by hook and name."""
        return {
            (each.meta.fx, each.meta.name): (
                each.value,
                each.cumulated_batch_size if each.meta.is_mean_reduction else 0,
            )
            for each in self._batches._results.values()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }

    def set_running_totals(self, totals: Mapping[tuple[str, str], Any]) -> None:
        """Restores `running_totals`. Each value must have been logged once, to create its entry."""
        for (hook, name), (value, count) in totals.items():
            entry = self._batches._results[f"{hook}.{name}"]
            entry.value = value
            entry.cumulated_batch_size = count
        # Otherwise Lightning takes the next batch for the epoch's first, and resets the totals.
        self._logging._first_loop_iter = False


def _around(owner: Any, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    wrap(owner, name, around)
