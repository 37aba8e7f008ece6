"""`LightningRunner`: runs a Lightning Trainer's `fit()` in each replica."""

import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tune_sgd.checkpoint.weights import check_weights, load_weights, state_of
from tune_sgd.lightning import arguments, checkpoint, internals, packages
from tune_sgd.lightning.gathering import Gathering
from tune_sgd.lightning.loader_hooks import LoaderHooks
from tune_sgd.lightning.logs import Relay
from tune_sgd.lightning.metric_objects import metrics_in
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.lightning.strategy import IN_MEMORY, strategy_for
from tune_sgd.lightning.training import LightningTraining
from tune_sgd.lightning.validation import Validation, is_users, overrides
from tune_sgd.runners.framework.attributes import by_class
from tune_sgd.runners.framework.feeds import Feed
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.pruning import without_masks
from tune_sgd.runners.framework.scored import ScoredWeights
from tune_sgd.runners.paused import PausedRunner
from tune_sgd.runners.paused_thread import Stop
from tune_sgd.training.results import Moment
from tune_sgd.utils.metrics import plain
from tune_sgd.utils.seeding import seed_all
from tune_sgd.utils.wrapping import after, before, replaced, wrap

# Imported as the replica starts, so that garbage collections between trials skip its objects.
importlib.import_module(packages.NAMES[importlib.util.find_spec("lightning") is None])

#: Set by `seed_everything`.
_USERS_SEED = "PL_GLOBAL_SEED"
_NO_DATA = object()


class LightningFit(Fit[LightningSettings]):
    """One call of `Trainer.fit`, which pauses after each validation."""

    field = "lightning"
    checkpoint: dict[str, Any]
    #: Lightning's `callback_metrics` as of the last result.
    _reported: dict[str, Any]
    _loops: internals.TrainerInternals
    _training: LightningTraining
    _validation: Validation
    _is_seeded = False
    _is_exporting = False
    #: Whether ModelPruning has put the weights back to their first values.
    _has_rewound = False

    def train(self) -> None:
        module, data, options = self._create()
        self._module = internals.bare(module)
        package = packages.package_of(self._module)
        self._package = package
        packages.quiet(package)
        arguments.check_module(self._module)
        self.scored = ScoredWeights(self._module)
        data = {} if data is _NO_DATA else arguments.fit_keywords(data, package)
        workers = self.spec.pool.num_workers
        folder = self.spec.trial.folder
        keywords = arguments.trainer_keywords(options, package, self.comm, workers, folder)
        keywords = arguments.for_rehearsal(keywords) if self.spec.rehearsal else keywords
        keywords["callbacks"].insert(
            0, packages.subclass(_FirstCallback, package, "Callback")(self)
        )
        trainer = package.Trainer(strategy=strategy_for(self, package), **keywords)
        self._trainer = trainer
        internals.check(trainer, package)
        self._relay = packages.subclass(Relay, package, "loggers.logger.DummyLogger")(folder)
        trainer.loggers = [*trainer.loggers, self._relay]
        self._take_over_loops()
        if self.saved is not None:
            self.checkpoint = checkpoint.for_lightning(self.saved, self.saved_trainer, self._module)
            self._loops.resume_plainly(is_inside_epoch=self.position.batch > 0)
            trainer.num_sanity_val_steps = 0
        try:
            with self.watching(self._validation):
                trainer.fit(module, **data, ckpt_path=self.saved and IN_MEMORY)
        except Stop:
            # Lightning takes a stop for a failure, and so skips the teardown hooks.
            for each in filter(None, [trainer.datamodule, self._module]):
                each.teardown("fit")
            raise

    def close(self) -> None:
        """Lightning takes the unwinding of a trial that Tune has ended or paused for a failure."""
        if hasattr(self, "_loops") and not self.thread.has_ended:
            trainer = self._trainer
            trainer.callbacks = []
            if trainer.datamodule is not None:
                trainer.datamodule.on_exception = lambda exception: None
            for logger in trainer.loggers:
                wrap(logger, "finalize", lambda finalize, status: finalize("success"))
        super().close()

    def take_logged(self) -> dict[str, Any]:
        now = dict(self._loops.callback_metrics())
        # Lightning never drops a key, but makes a new tensor whenever one has been logged.
        fresh = {key: value for key, value in now.items() if value is not self._reported.get(key)}
        logged = self._relay.logged | self._validation.step_values | fresh
        self._reported = now
        self._relay.logged = {}
        self._validation.step_values = {}
        return plain(logged)  # type: ignore[no-any-return]

    def moment(self) -> Moment:
        return Moment(self.position.epoch, self._trainer.global_step)

    def limit(self) -> Moment:
        limits = self._trainer.max_epochs, self._trainer.max_steps
        return Moment(*(math.inf if most in (None, -1) else most for most in limits))

    def trainer_state(self) -> dict[str, Any]:
        self._trainer.save_checkpoint(IN_MEMORY, weights_only=False)
        dumped = self.checkpoint
        self.checkpoint = {}
        return {
            "checkpoint": checkpoint.from_lightning(dumped, self._module),
            "should_stop": self._trainer.should_stop,
            "accumulate_grad_batches": self._trainer.accumulate_grad_batches,
            "callback_metrics": dict(self._loops.callback_metrics()),
            "training": self._training.state_dict(),
            "scored": self._validation.scored,
            "loader_hooks": self._hooks.state_dict(),
            "has_rewound": self._has_rewound,
        }

    def reloads_data(self) -> bool:
        return bool(self._trainer.reload_dataloaders_every_n_epochs)

    def export(self, folder: Path) -> None:
        with replaced(self, "_is_exporting", True):
            self._trainer.save_checkpoint(folder / checkpoint.FILE, weights_only=False)

    def on_export(self, dumped: dict[str, Any]) -> None:
        if self._is_exporting and (scored := self.scored.in_place_of(dumped["state_dict"])):
            dumped["state_dict"] = scored

    def on_setup_hooks_done(self) -> None:
        seed_all(self.seed)
        self._is_seeded = True

    def on_optimizers_built(self) -> None:
        if not self._is_seeded:
            raise internals.missed_barrier_error()
        trainer = self._trainer
        package = self._package
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        self.adopt(self._module, trainer.optimizers, schedulers)
        self._built_groups = [list(each.param_groups) for each in trainer.optimizers]
        self.results.may_overflow = getattr(trainer, "scaler", None) is not None
        # These callbacks read what the module's own on_train_epoch_end has just logged.
        watchers = package.callbacks.EarlyStopping, package.callbacks.Checkpoint
        for callback in (each for each in trainer.callbacks if isinstance(each, watchers)):
            before(callback, "on_train_epoch_end", self._training.flush_epoch)
        for pruning in self._prunings():
            note = functools.partial(setattr, self, "_has_rewound", True)
            after(pruning, "apply_lottery_ticket_hypothesis", note)
        hooked = [(self._module, package.LightningModule)]
        hooked += [(c, package.Callback) for c in trainer.callbacks if is_users(c, package)]
        self._logs_late = any(overrides(each, "on_train_batch_end", base) for each, base in hooked)

    def on_loss(self, loss: torch.Tensor) -> None:
        self._training.on_loss(loss)

    def whole_loss(self, closure: Callable[[], Any]) -> Any:
        return self._training.whole_loss(closure)

    def feed(self, loader: Any) -> Any:
        loader = loader.original if isinstance(loader, Feed) else loader
        if self._hooks.role != "training":
            return self._validation.feed(loader)
        self._hooks.count += 1
        return self._training.feed(loader, self._hooks.count - 1)

    def on_restore(self) -> None:
        assert self.saved is not None
        self._trainer.should_stop = self.saved_trainer["should_stop"]
        # Masks come later, so that the optimizers are built on the parameters' first names.
        names = state_of(self._module)
        models = [without_masks(each, names) for each in self.saved["models"]]
        weights = [self._module], models, self.saved.get("changed_buffers", ())
        check_weights(*weights)
        load_weights(*weights)

    def on_resume(self) -> None:
        self._hooks.repeat()
        if self.position.batch:
            self._training.load_state_dict(self.saved_trainer["training"])
        # On one device, a rewind leaves the callback's copy sharing its memory with the weights.
        for pruning in self._prunings() if self.saved_trainer.get("has_rewound") else ():
            if internals.can_rewind(pruning):
                pruning.apply_lottery_ticket_hypothesis()

    @property
    def world_size(self) -> int:
        return 1 if self.is_evaluating and self._validation.is_one_process else self.comm.size

    def acts_alone(self, call: str) -> bool:
        return self._validation.acts_alone(call)

    def _prunings(self) -> list[Any]:
        kind = self._package.callbacks.ModelPruning
        return [each for each in self._trainer.callbacks if isinstance(each, kind)]

    def _create(self) -> tuple[Any, Any, Any]:
        """The module, the data and the Trainer's keywords."""
        os.environ.pop(_USERS_SEED, None)  # The driver's, which a replica may have inherited.
        code = self.spec.load_code()
        config = self.config
        module = code["module_creator"](config)
        seed_all(int(os.getenv(_USERS_SEED, self.spec.settings.data_seed)))
        data = code["data_creator"](config) if "data_creator" in code else _NO_DATA
        options = code.get("trainer_config", {})
        options = options(config) if callable(options) else options
        self.seed = int(os.getenv(_USERS_SEED, self.seed))
        self._data_seed = int(os.getenv(_USERS_SEED, self.spec.settings.data_seed))
        return module, data, options

    def _take_over_loops(self) -> None:
        loops = internals.TrainerInternals(self._trainer)
        self._loops = loops
        self._training = LightningTraining(self, self._trainer, loops)
        self._validation = Validation(self, self._trainer, self._package, loops)
        self.gathering = Gathering(self, self._trainer)
        self._hooks = LoaderHooks(self, self._trainer, loops, self._data_seed)
        self._reported = {}
        loops.replace_prepare_data(self._prepare_data)
        loops.skip_sigterm_broadcast()
        loops.keep_metrics_on_device()
        loops.before_reading_logs(self._flush_late_logs, self._flush_epoch)
        loops.at_start(self._begin)
        loops.before_epoch(lambda: self.seed_alike("epoch"))
        loops.after_batch(self._after_batch)
        loops.after_epoch(self._after_epoch)

    def _prepare_data(self) -> None:
        """Replaces Lightning's `prepare_data`, whose barrier would wait for ever on a lost rank."""
        trainer = self._trainer
        for each in filter(None, [trainer.datamodule, self._module]):
            if trainer.is_global_zero or (each.prepare_data_per_node and not trainer.local_rank):
                each.prepare_data()
            trainer.strategy.barrier()
        # The `setup` hooks come next. A random split in one must be the same in every trial.
        seed_all(self._data_seed)

    def _begin(self) -> None:
        trainer = self._trainer
        package = self._package
        saved = self.saved_trainer
        if saved is not None:
            for optimizer, built in zip(self.strategy.optimizers, self._built_groups, strict=True):
                # BaseFinetuning puts in the saved groups, with the old rates.
                if optimizer.param_groups[0] is not built[0]:
                    optimizer.param_groups = built
            self._loops.callback_metrics().update(saved["callback_metrics"])
            self._reported = saved["callback_metrics"]
            self._validation.scored = saved.get("scored")
            scheduling = package.callbacks.GradientAccumulationScheduler
            if any(isinstance(callback, scheduling) for callback in trainer.callbacks):
                trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]
        users = [each for each in trainer.callbacks if is_users(each, package)]
        # A `state_dict`, perhaps an inherited one, may leave out a counter.
        saving = [each for each in users if overrides(each, "state_dict", package.Callback)]
        lightnings = [*vars(package.LightningModule()), "_hparams"]
        roots = {
            **by_class(c for c in users if c not in saving),
            **{f"beside {k}": (c, _other_than(c, list)) for k, (c, _) in by_class(saving).items()},
            **{k: (m, ["_device"]) for k, m in metrics_in(self._module, trainer.callbacks).items()},
            "module": (self._module, lightnings),
        }
        if (data := trainer.datamodule) is not None:
            # Only what began as a plain value, since the rest may be the data itself.
            roots["datamodule"] = data, _other_than(data)
        others = [trainer, trainer.datamodule, *trainer.loggers, *trainer.callbacks]
        self.begin(roots, others)

    def _flush_late_logs(self) -> None:
        if self.is_evaluating:
            return
        if self._logs_late:
            self._training.flush_batch()
        self._training.end_batch()
        self.seed_alike("after a batch")

    def _flush_epoch(self) -> None:
        if not self.is_evaluating:
            self._training.flush_epoch()

    def _after_batch(self) -> None:
        # At an epoch's end the result waits for the hooks and schedulers that follow.
        if self._validation.has_run and not self._loops.is_epoch_over:
            self._validation.has_run = False
            self.pause()

    def _after_epoch(self) -> None:
        self._training.end_epoch()
        validates = self._trainer.enable_validation and self._trainer.val_dataloaders != []
        is_due = self._validation.has_run or not validates
        self._validation.has_run = False
        # The last result waits for the end, where a callback may still change the weights.
        if is_due and not self._loops.is_fit_over:
            self.pause()


def _other_than(owner: Any, *kinds: type) -> list[str]:
    """The attributes that hold no number, text or value of these kinds."""
    return [k for k, v in vars(owner).items() if not isinstance(v, (int, float, str, *kinds))]


class _FirstCallback:
    """Tells the fit where training stands, before any callback of the user's runs."""

    def __init__(self, fit: LightningFit) -> None:
        self._fit = fit

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        stoppers = trainer.early_stopping_callbacks
        self._patiences = [(stopper, stopper.patience) for stopper in stoppers]

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        for stopper, patience in self._patiences:
            stopper.patience = patience  # The config wins over what Lightning has just restored.

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._fit._training.begin_batch(batch)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._fit.strategy.is_unsynced:  # The last step of an accumulation returned no loss.
            self._fit.strategy.sync()
        self._fit.gradients.before_update(optimizer)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._fit._training.flush_batch()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        # The first reading computes torchmetrics objects, which takes all ranks. A progress bar,
        # or a callback that prints, would read them on rank 0 alone.
        trainer.callback_metrics  # noqa: B018


class LightningRunner(PausedRunner[LightningSettings]):
    """Runs one `LightningFit` at a time."""

    call_class = LightningFit
    checkpoint_fields = (LightningFit.field,)
    variables = ("PL_", "CUBLAS_WORKSPACE_CONFIG")
