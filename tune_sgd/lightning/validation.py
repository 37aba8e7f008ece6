"""`Validation`: each rank runs all batches, unless they take turns under `shard_validation`.

No batch is cut, so whatever `validation_step` computes is what one process would.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from tune_sgd.data.batches import first_tensor
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.lightning.gathering import VALIDATION_HOOKS
from tune_sgd.lightning.internals import TrainerInternals
from tune_sgd.lightning.logs import Logs, RankWeight
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.framework.feeds import EvaluationFeed, source_of
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.hooks import own_code
from tune_sgd.training.health import weight_norms
from tune_sgd.training.joins import WHOLE_SET, Reading
from tune_sgd.training.own_collectives import names_under
from tune_sgd.training.user_code import mistake

#: The calls of torch.distributed that work on parts of any length. `self.all_gather` is ours.
_COLLECTIVES = {"all_reduce", "all_gather_object", "gather_object"}
_CANNOT_DEAL = (
    "This joins the ranks by torch.distributed, but validation has too few batches for "
    "shard_validation to split, so samples may count several times. Use self.all_gather, or "
    "smaller batches."
)
_IN_TURNS = (
    "{} needs all ranks, but each runs other validation batches. Move it to "
    "on_validation_epoch_end. Or set shard_validation=False if it is right on the whole set, as a "
    "mean over the ranks is."
)


@dataclass(frozen=True, kw_only=True)
class _Dealer(BatchSplitter):
    """Gives this rank a batch either whole or not at all."""

    is_mine: Callable[[int], bool]
    batch_size: int

    def cut(self, total: int, offset: int = 0) -> tuple[range, int]:
        samples = total if self.is_mine(offset // self.batch_size) else 0
        return range(samples), samples


class Validation:
    """Makes a validation count each sample once, whichever ranks run it.

    It is the `Reader` of `watching_joins`.
    """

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
        #: The samples that this rank has run of the current validation.
        self._samples = 0
        loops.around_validation(self._running)
        loops.around_validation_batch(self._run_batch)
        loops.after_validation_loader(self._end_loader)
        loops.after_validation_batches(self._keep_weights)
        loops.at_end(self._score_final_weights)

    def feed(self, loader: Any) -> Any:
        """Wraps a validation loader. One with its own `__iter__` stays, and every rank reads it."""
        if type(loader).__iter__ is not DataLoader.__iter__:
            return loader
        fit = self._fit
        source = source_of(loader, "validation")
        dealer = None
        if source.batch_size and not source.is_iterable:  # Any other is read whole, and skipped.
            dealer = _Dealer(is_mine=self._is_mine, batch_size=source.batch_size)
        alone = Communicator(0, 1, fit.comm.device, fit.comm.backend)
        # Seeded by data_seed, so that every trial is scored on the same samples.
        sharded = ShardedLoader(source, alone, True, fit.spec.settings.data_seed, 1, dealer)
        fit.run.loaders.add(sharded)
        return EvaluationFeed(loader, sharded)

    def acts_alone(self, call: str) -> bool:
        if self._is_in_turn:
            raise mistake(_IN_TURNS.format(f"Calling {call}()"))
        return self.reading() == "whole"

    def reading(self) -> Reading:
        if self._fit.is_evaluating and not self._is_dealt:
            return "whole"
        return "part" if self._fit.batch is not None or self._step is not None else None

    def why_not_join(self) -> str | None:
        if self._is_in_turn:
            return _IN_TURNS.format("This torch.distributed call")
        is_allowed = self._fit.spec.settings.shard_validation is False
        # The sanity check is never dealt out, and its values are dropped.
        if is_allowed or self.reading() != "whole" or self._trainer.sanity_checking:
            return None
        return _CANNOT_DEAL if self._wants_to_deal else WHOLE_SET

    def is_alike(self, value: Any) -> bool:
        if self._is_in_turn:
            raise mistake(_IN_TURNS.format("A metric's compute()"))
        return len(set(self._fit.comm.at("a torchmetrics compute()").gather(value))) == 1

    @property
    def is_one_process(self) -> bool:
        """Whether all that the running validation does to join the ranks adds nothing."""
        return self.reading() == "whole" and not self._has_own_collective

    @property
    def _is_in_turn(self) -> bool:
        return self._is_dealt and self._step is not None

    @functools.cached_property
    def _has_own_collective(self) -> bool:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        return bool(names_under(own_code(owners, VALIDATION_HOOKS)) & _COLLECTIVES)

    @property
    def _wants_to_deal(self) -> bool:
        wanted = self._fit.spec.settings.shard_validation
        return self._has_own_collective if wanted is None else wanted

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._fit.evaluating():
            self._is_dealt = False
            self._is_dealt = self._may_deal()
            self._logs.is_whole = not self._is_dealt
            self._samples = 0
            self._fit.seed_alike("validation")
            yield
            self._fit.seed_alike("after validation")
        self.has_run = not self._trainer.sanity_checking

    def _may_deal(self) -> bool:
        size = self._fit.comm.size
        plan = self._loops.validation_plan()
        # torchmetrics fails on a rank that has had no batch.
        is_enough = plan and min(plan) >= size
        is_possible = size > 1 and is_enough and not self._trainer.sanity_checking
        return bool(is_possible and self._wants_to_deal)

    def _is_mine(self, index: int) -> bool:
        return not self._is_dealt or index % self._fit.comm.size == self._fit.comm.rank

    def _run_batch(self, step: Any, batch: Any, index: int, loader: int, *rest: Any) -> None:
        self._loader_index = loader
        if not self._is_mine(index):
            return
        if self._is_dealt:
            first = first_tensor(batch)
            self._samples += len(first) if first is not None and first.ndim else 1
        self._fit.seed_alike("validation", loader, index)
        self._step = batch, index
        try:
            step(batch, index, loader, *rest)
        finally:
            self._step = None

    def _end_loader(self) -> None:
        if self._is_dealt:
            self._logs.flush(RankWeight(1))

    def _keep_weights(self) -> None:
        if not self._trainer.sanity_checking:
            self.scored = self._weights_now()
            self._fit.scored.keep()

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
                self._logs.flush(RankWeight(self._samples))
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
