"""`Validation`: the ranks deal out whole batches, or each runs them all.

No batch is cut, so whatever `validation_step` computes is what one process would.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.lightning.internals import TrainerInternals
from tune_sgd.lightning.logs import Logs, RankWeight
from tune_sgd.lightning.metric_objects import Overrides, metrics_in
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.framework.feeds import EvaluationFeed, source_of
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.training.health import weight_norms
from tune_sgd.training.user_code import mistake

#: A module or callback with one of these hooks may work on outputs that it has collected.
_MODULE_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_CALLBACK_HOOK = "on_validation_batch_end"


@dataclass(frozen=True, kw_only=True)
class _Dealer(BatchSplitter):
    """Gives this rank a batch either whole or not at all."""

    is_mine: Callable[[int], bool]
    batch_size: int

    def cut(self, total: int, offset: int = 0) -> tuple[range, int]:
        samples = total if self.is_mine(offset // self.batch_size) else 0
        return range(samples), samples


class Validation:
    """Decides whether the ranks may share a validation's batches, and merges what they log."""

    def __init__(
        self,
        fit: Fit[LightningSettings],
        trainer: Any,
        package: ModuleType,
        loops: TrainerInternals,
    ) -> None:
        #: Whether a validation, other than the sanity check, has run since the last result.
        self.has_run = False
        #: What was logged for single steps, which Lightning gives to its loggers alone.
        self.step_values: dict[str, Any] = {}
        #: The step and the weights that were validated last.
        self.scored: tuple[int, str] | None = None
        self._fit = fit
        self._trainer = trainer
        self._package = package
        self._loops = loops
        #: Whether each rank runs only every n-th batch of the current validation.
        self._is_dealt = False
        #: The batch that is running, and its index.
        self._step: tuple[Any, int] | None = None
        self._record = loops.route_logs(False, self._log)
        self._logs = Logs(fit.comm, self._note)
        self._loader_index = 0
        self._unsynced = Overrides("distributed_available_fn", bool)
        self._refusing = Overrides("dist_sync_fn", _refuse_sync)
        loops.around_validation(self._running)
        loops.around_validation_batch(self._run_batch)
        loops.after_validation_loader(self._end_loader)
        loops.at_end(self._score_final_weights)

    def feed(self, loader: Any) -> Any:
        """Wraps a validation loader. One with its own `__iter__` stays, and every rank reads it."""
        if type(loader).__iter__ is not DataLoader.__iter__:
            return loader
        fit = self._fit
        source = source_of(loader, "validation")
        dealer = None
        if source.batch_size and not source.is_iterable:
            dealer = _Dealer(is_mine=self._is_mine, batch_size=source.batch_size)
        alone = Communicator(0, 1, fit.comm.device, fit.comm.backend)
        # Seeded by data_seed, so that every trial is scored on the same samples.
        sharded = ShardedLoader(source, alone, True, fit.spec.settings.data_seed, 1, dealer)
        fit.run.loaders.add(sharded)
        return EvaluationFeed(loader, sharded)

    def acts_alone(self, call: str) -> bool:
        if self._is_dealt and self._step is not None:
            raise _collective_error(call)
        return self._fit.is_evaluating and not self._is_dealt

    def end(self) -> None:
        """Training goes on, so all metrics count each rank's own samples again."""
        self._unsynced.set(())

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._fit.evaluating():
            self._is_dealt = False
            self._is_dealt = self._may_deal()
            self._logs.is_whole = not self._is_dealt
            metrics = metrics_in(self._trainer.lightning_module, self._trainer.callbacks).values()
            self._metrics = [(metric, metric.update_count) for metric in metrics]
            self._unsynced.set(() if self._is_dealt else metrics)
            self._fit.seed_alike("validation")
            yield
            self._fit.seed_alike("after validation")
        self.has_run = not self._trainer.sanity_checking

    def _may_deal(self) -> bool:
        trainer = self._trainer
        package = self._package
        size = self._fit.comm.size
        plan = self._loops.validation_plan()
        wanted = self._fit.spec.settings.shard_validation
        if wanted is None:
            module = trainer.lightning_module
            users = [each for each in trainer.callbacks if is_users(each, package)]
            wanted = not (
                any(overrides(module, hook, package.LightningModule) for hook in _MODULE_HOOKS)
                or any(overrides(each, _CALLBACK_HOOK, package.Callback) for each in users)
            )
        # torchmetrics fails on a rank that has had no batch.
        is_enough = all(_can_deal(feed) and most >= size for feed, most in plan)
        return bool(wanted and size > 1 and plan and is_enough and not trainer.sanity_checking)

    def _is_mine(self, index: int) -> bool:
        return not self._is_dealt or index % self._fit.comm.size == self._fit.comm.rank

    def _run_batch(self, step: Any, batch: Any, index: int, loader: int, *rest: Any) -> None:
        self._loader_index = loader
        if not self._is_mine(index):
            return
        if self._is_dealt and index < self._fit.comm.size:
            self._refusing.set(metric for metric, _ in self._metrics)
        self._fit.seed_alike("validation", loader, index)
        self._step = batch, index
        try:
            step(batch, index, loader, *rest)
        finally:
            self._step = None

    def _end_loader(self) -> None:
        self._refusing.set(())
        if not self._trainer.sanity_checking:
            self.scored = self._weights_now()
        if self._is_dealt:
            self._logs.flush(RankWeight(1))
        else:
            # Metrics that only training has updated hold each rank's own samples, and must sync.
            self._unsynced.set(m for m, n in self._metrics if not n or m.update_count != n)

    def _weights_now(self) -> tuple[int, str]:
        return self._trainer.global_step, weight_norms(self._fit.strategy.models).hex()

    def _score_final_weights(self) -> None:
        """Validates again if a callback, such as weight averaging, changed the final weights."""
        step, weights = self._weights_now()
        is_stale = self.scored is not None and self.scored[0] == step and self.scored[1] != weights
        if any(self._fit.comm.at("the end of training").gather(is_stale)):
            self._loops.validate()

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        if self._step is None:
            self._logs.log(hook, name, value, 0, **options)
            if self._is_dealt and not options["rank_zero_only"]:
                self._logs.flush(RankWeight(1))
            return
        batch, index = self._step
        is_mean = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]) in ("mean", "avg")
        needs_size = options["on_epoch"] and is_mean and not hasattr(value, "compute")
        if self._is_dealt and needs_size and options["batch_size"] is None:
            options["batch_size"] = self._package.utilities.data.extract_batch_size(batch)
        self._logs.log(hook, name, value, index, **options)

    def _note(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._record(hook, name, value, **options)
        if options["on_step"] and not (hasattr(value, "compute") or self._trainer.sanity_checking):
            key = f"{name}_step" if options["on_epoch"] else name
            if options["add_dataloader_idx"] and len(self._trainer.num_val_batches) > 1:
                key += f"/dataloader_idx_{self._loader_index}"
            self.step_values[key] = value.detach()


def is_users(callback: Any, package: ModuleType) -> bool:
    return not type(callback).__module__.startswith((package.__name__, "tune_sgd."))


def overrides(thing: Any, method: str, base: type) -> bool:
    return getattr(type(thing), method) is not getattr(base, method)


def _can_deal(feed: Any) -> bool:
    source = feed.loader.source if isinstance(feed, EvaluationFeed) else None
    return bool(source and source.batch_size and not source.is_iterable)


def _refuse_sync(*args: Any, **kwargs: Any) -> None:
    raise _collective_error("a metric's compute")


def _collective_error(call: str) -> SettingsError:
    return mistake(
        f"Calling {call}() needs all ranks, but each runs other validation batches. Move it to "
        "on_validation_epoch_end, or set shard_validation=False."
    )
