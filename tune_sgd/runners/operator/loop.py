"""`OperatorLoop`: runs an operator over the data, and turns what it returns into results."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import Cursor
from tune_sgd.data.whole import whole_loader
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.operator import TrainingOperator, inference_models, overridden_hooks
from tune_sgd.runners.operator.steps import (
    Steps,
    TrainingSteps,
    ValidationSteps,
    VirtualTrainingSteps,
)
from tune_sgd.runners.operator.user_steps import UserSteps
from tune_sgd.settings.groups import DataSettings
from tune_sgd.training import health
from tune_sgd.training.joins import watching_joins
from tune_sgd.training.own_collectives import names_a_collective
from tune_sgd.training.results import Result, Work
from tune_sgd.utils import rehearsal
from tune_sgd.utils.metrics import (
    checked_metrics,
    merge_loop_results,
    plain,
    prefixed,
)
from tune_sgd.utils.seeding import derive_seed, seed_all


class OperatorLoop:
    """One rank's operator and loaders. All its public methods are collective."""

    def __init__(
        self,
        operator: TrainingOperator,
        train: ShardedLoader,
        validation: ShardedLoader | None,
        settings: DataSettings,
    ) -> None:
        self.operator = operator
        self.state = operator._tune_sgd.state
        self.state.is_whole_by_default = settings.shard_validation is None
        self._data_seed = settings.data_seed
        self._scores_whole = self.state.is_split and _needs_whole_set(operator, settings)
        self.train_loader = train
        self.validation_loader = validation and self._for_scoring(validation)
        #: The iterator of the call that is running, for the progress bar.
        self.steps: Steps | None = None
        self._strategy = self.state.strategy
        self._results = self.state.results
        self._weights = operator._tune_sgd.weights
        self._own_steps = bool({"train_batch", "train_epoch"} & overridden_hooks(type(operator)))
        # Opening a training stream once more might advance it.
        examples = (train.source.is_iterable and self.validation_loader) or train
        operator._tune_sgd.example_batch = examples.example_batch

    def train(self, num_steps: int | None, info: Mapping[str, Any]) -> Result:
        metrics, facts = self._train(num_steps, info)
        del facts["time_val_s"]
        return metrics | facts | {"diverged": self._results.diverged}

    def _train(self, num_steps: int | None, info: Mapping[str, Any]) -> tuple[Result, Result]:
        """The operator's metrics, and the facts."""
        start = time.perf_counter()
        state = self.state
        strategy = self._strategy
        strategy.follow_optimizers()
        state.scored.end()
        self._weights.begin_training()
        kind = TrainingSteps if state.virtual is None else VirtualTrainingSteps
        steps = kind(state, self.train_loader, self._weights, num_steps)
        with self._watching(steps) if self._own_steps else nullcontext():
            returned = self._run(self.operator.train_epoch, steps, info, training=True)
        strategy.buffers.share(strategy.comm)
        own = returned, steps.samples, health.weight_norms(strategy.models), state.position.cursor
        returns, samples, norms, cursors = zip(*strategy.comm.gather(own), strict=True)
        if self.train_loader.per_rank:
            state.position.rank_cursors = list(cursors)
        metrics = _merged(returns, samples, "train_")
        self._results.note_keys(metrics)
        self._results.judge(health.weights_are_finite(norms, strategy.models), metrics)
        return metrics, self._facts(sum(samples), steps.batches, time.perf_counter() - start)

    def validate(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        if (loader := self.validation_loader) is None:
            raise SettingsError(
                "There is no validation data. Return (train, validation) from data_creator."
            )
        start = time.perf_counter()
        metrics, samples = self._score(loader, num_steps, info)
        self._results.note_keys(metrics)
        # Quantization's observers, for one, go on learning in eval mode.
        self._strategy.buffers.share(self._strategy.comm)
        if not self._results.diverged:
            self.state.schedule.tick("validation", metrics.get("val_loss"))
        return metrics | {"val_samples": samples, "time_val_s": time.perf_counter() - start}

    def evaluate(self, loader: ShardedLoader, info: Mapping[str, Any]) -> dict[str, Any]:
        """As `validate`, on other data, from which neither a scheduler nor a buffer learns."""
        start = time.perf_counter()
        with self._strategy.buffers.kept():
            metrics, samples = self._score(self._for_scoring(loader), None, info)
        named = {f"test_{key.removeprefix('val_')}": value for key, value in metrics.items()}
        return named | {"test_samples": samples, "time_test_s": time.perf_counter() - start}

    def _for_scoring(self, loader: ShardedLoader) -> ShardedLoader:
        if not self._scores_whole or loader.per_rank:
            return loader
        return whole_loader(loader, self.state.strategy.comm, self._data_seed)

    def _score(
        self, loader: ShardedLoader, num_steps: int | None, info: Mapping[str, Any]
    ) -> tuple[dict[str, Any], int]:
        steps = ValidationSteps(self.state, loader, self._weights, num_steps)
        is_whole = self._scores_whole and not loader.per_rank
        own = self._run(self.operator.validate, steps, info, False, is_whole), steps.samples
        returns, samples = zip(*self._strategy.comm.gather(own), strict=True)
        if not any(samples) and "validate" not in overridden_hooks(type(self.operator)):
            raise loader.empty_error()
        return _merged(returns, samples, "val_"), max(samples) if is_whole else sum(samples)

    def iterate(self, num_steps: int | None, validation_steps: int | None) -> Result:
        """One result of a trial. A diverged one gets the worst scores, at no further cost."""
        results = self._results
        if results.diverged:
            metrics: Result = {}
            facts = self._skip_training(num_steps)
        else:
            metrics, facts = self._train(num_steps, {})
        if self.validation_loader is not None:
            facts["val_samples"] = 0
            if not results.diverged:
                scores = self._validate_as_trial(validation_steps)
                facts |= {key: scores.pop(key) for key in ("val_samples", "time_val_s")}
                results.judge(True, scores)
                metrics |= scores
            elif not any(key.startswith("val_") for key in results.keys):
                # A diverged trial's rows have every key too, so validation has to show its keys.
                with health.zeroed_weights(self._strategy.models):
                    self.validate(validation_steps, {})
        return results.build(metrics, facts) | facts

    def watch_scored_weights(self) -> bool:
        """False with the default validation, which scores the very weights that are saved."""
        operator = self.operator
        if not {"validate", "validate_batch"} & overridden_hooks(type(operator)):
            return False
        models = inference_models(operator)
        self.state.scored.begin(models, takes_copies=models == operator.models)
        return True

    def _validate_as_trial(self, num_steps: int | None) -> dict[str, Any]:
        """As `validate`, and keeps the weights that an operator has swapped in for it."""
        if not self.watch_scored_weights():
            return self.validate(num_steps, {})
        scored = self.state.scored
        scored.watch()
        try:
            scores = self.validate(num_steps, {})
        finally:
            scored.rest()
        scored.note_metrics(scores, self._results.required)
        return scores

    def _skip_training(self, num_steps: int | None) -> Result:
        """Advances the counters as training would, so that stop conditions are still met."""
        position = self.state.position
        per_epoch = self.train_loader.count(position.epoch, Cursor())
        self.state.position = position.skipped(num_steps, per_epoch)
        self.train_loader.close_epoch()
        return self._facts(samples=0, batches=0, elapsed_s=0.0)

    @contextmanager
    def _watching(self, steps: TrainingSteps) -> Iterator[None]:
        """Checks the backward passes and updates of an operator that makes its own steps."""
        strategy = self._strategy
        needs_step = [
            *["max_grad_norm"] * (strategy.settings.max_grad_norm is not None),
            *["scheduler_step_freq='update'"] * self.state.schedule.follows("update"),
        ]
        before = (
            health.weight_norms(strategy.models) if needs_step and not strategy.updates else None
        )
        is_fresh = not self.train_loader.source.is_prebatched
        steps.user_steps = UserSteps(self.state, is_fresh)
        with steps.user_steps.watching():
            yield
        if before and not strategy.updates and before != health.weight_norms(strategy.models):
            raise SettingsError(
                f"{needs_step[0]} acts in optimizer.step(), but the operator changes the weights "
                "without calling it. Do that work in your own step, and leave the setting out."
            )

    def _run(
        self,
        hook: Callable[..., Any],
        steps: Steps,
        info: Mapping[str, Any],
        training: bool,
        is_whole: bool = False,
    ) -> dict[str, Any]:
        state = self.state
        comm = self._strategy.comm
        state.modes.set(training)
        # For what a loop draws before its first batch.
        rank = comm.rank if state.virtual is None and not is_whole else 0
        seed_all(derive_seed("loop", state.seed, state.position.global_step, rank))
        self.steps = steps
        try:
            with (
                rehearsal.in_thread(),
                state.running_loop(is_whole),
                watching_joins(state) if comm.size > 1 else nullcontext(),
            ):
                with torch.set_grad_enabled(training), self._strategy.precision.autocast():
                    returned = hook(steps, dict(info))
                if isinstance(steps, TrainingSteps):
                    steps.finish_step()
        finally:
            self.steps = None
        return dict(plain(checked_metrics(returned, hook.__name__)))

    def _facts(self, samples: int, batches: int, elapsed_s: float) -> Result:
        return self.state.facts(Work(self.state.moment, samples, elapsed_s)) | {
            "train_batches": batches,
            "batch_size": self.train_loader.batch_size or round(samples / max(batches, 1)),
        }


def _needs_whole_set(operator: TrainingOperator, settings: DataSettings) -> bool:
    """The default hooks are exact on split data, and so is code that was written for it."""
    kind = type(operator)
    if not {"validate", "validate_batch"} & overridden_hooks(kind):
        return False
    if settings.shard_validation is None:
        return not names_a_collective([kind, kind.validate, kind.validate_batch])
    return not settings.shard_validation


def _merged(returns: Any, samples: Any, prefix: str) -> dict[str, Any]:
    return prefixed(merge_loop_results(list(zip(returns, samples, strict=True))), prefix)
