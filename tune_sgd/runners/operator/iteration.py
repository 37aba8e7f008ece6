"""`TrainingLoop`: runs an operator over the data, and turns what it returns into results."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import Cursor
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.operator import TrainingOperator, overridden_hooks
from tune_sgd.runners.operator.steps import (
    Steps,
    TrainingSteps,
    ValidationSteps,
    VirtualTrainingSteps,
)
from tune_sgd.runners.operator.user_steps import UserSteps
from tune_sgd.training import health
from tune_sgd.utils.metrics import (
    checked_metrics,
    loss_diverged,
    merge_loop_results,
    plain,
    prefixed,
    sentinel_values,
)
from tune_sgd.utils.seeding import derive_seed, seed_all


class TrainingLoop:
    """`train`, `validate` and `iterate` are collective."""

    def __init__(
        self, operator: TrainingOperator, train: ShardedLoader, validation: ShardedLoader | None
    ) -> None:
        self.operator = operator
        self.state = operator._tune_sgd.state
        self.train_loader = train
        self.validation_loader = validation
        #: The iterator of the call that is running, for the progress bar.
        self.steps: Steps | None = None
        self._strategy = self.state.strategy
        self._weights = operator._tune_sgd.weights
        self._own_steps = bool({"train_batch", "train_epoch"} & overridden_hooks(type(operator)))
        # Opening a training stream once more might advance it.
        examples = validation if validation and train.source.is_iterable else train
        operator._tune_sgd.example_batch = examples.example_batch

    def train(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        start, state, strategy = time.perf_counter(), self.state, self._strategy
        strategy.follow_optimizers()
        self._weights.begin_training()
        kind = TrainingSteps if state.virtual is None else VirtualTrainingSteps
        steps = kind(state, self.train_loader, self._weights, num_steps)
        with self._watching(steps) if self._own_steps else nullcontext():
            returned = self._run(self.operator.train_epoch, steps, info, training=True)
        if self._weights.check is not None:
            self._weights.check.compare(strategy.comm)
        strategy.buffers.share(strategy.comm)
        own = returned, steps.samples, health.weight_norms(strategy.models), state.position.cursor
        returns, samples, norms, cursors = zip(*strategy.comm.gather(own), strict=True)
        if self.train_loader.per_rank:
            state.position.rank_cursors = list(cursors)
        metrics = _merged(returns, samples, "train_")
        state.metric_keys.update(dict.fromkeys(metrics))
        finite = health.weights_are_finite(norms, strategy.models)
        state.diverged = not finite or loss_diverged(metrics.get("train_loss"))
        return metrics | self._facts(sum(samples), steps.batches, time.perf_counter() - start)

    def validate(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        if (loader := self.validation_loader) is None:
            raise SettingsError(
                "There is no validation data. Return (train, validation) from data_creator."
            )
        start = time.perf_counter()
        metrics, samples = self._score(loader, num_steps, info)
        self.state.metric_keys.update(dict.fromkeys(metrics))
        # Quantization's observers, for one, go on learning in eval mode.
        self._strategy.buffers.share(self._strategy.comm)
        if not self.state.diverged:
            self.state.schedule.tick("validation", metrics.get("val_loss"))
        return metrics | {"val_samples": samples, "time_val_s": time.perf_counter() - start}

    def evaluate(self, loader: ShardedLoader, info: Mapping[str, Any]) -> dict[str, Any]:
        """As `validate`, on other data, from which neither a scheduler nor a buffer learns."""
        start = time.perf_counter()
        with self._strategy.buffers.kept():
            metrics, samples = self._score(loader, None, info)
        named = {f"test_{key.removeprefix('val_')}": value for key, value in metrics.items()}
        return named | {"test_samples": samples, "time_test_s": time.perf_counter() - start}

    def _score(
        self, loader: ShardedLoader, num_steps: int | None, info: Mapping[str, Any]
    ) -> tuple[dict[str, Any], int]:
        steps = ValidationSteps(self.state, loader, self._weights, num_steps)
        own = self._run(self.operator.validate, steps, info, training=False), steps.samples
        returns, samples = zip(*self._strategy.comm.gather(own), strict=True)
        if not any(samples) and "validate" not in overridden_hooks(type(self.operator)):
            raise loader.empty_error()
        return _merged(returns, samples, "val_"), sum(samples)

    def iterate(self, num_steps: int | None, validation_steps: int | None) -> dict[str, Any]:
        """One result of a trial. A diverged one gets the worst scores, at no further cost."""
        state = self.state
        result = self._skip_training(num_steps) if state.diverged else self.train(num_steps, {})
        if self.validation_loader is None:
            result["time_val_s"] = 0.0
        elif not state.diverged:
            result.update(self.validate(validation_steps, {}))
            state.diverged = loss_diverged(result.get("val_loss"))
        else:
            # Tune ends a sweep at a result without its metric, so the keys must be learned.
            if not any(key.startswith("val_") for key in state.metric_keys):
                with health.zeroed_weights(self._strategy.models):
                    self.validate(validation_steps, {})
            result.update(val_samples=0, time_val_s=0.0)
        if not state.diverged:
            return result
        counts = {key: result[key] for key in ("train_samples", "train_batches")}
        worst = sentinel_values(state.metric_keys, self.operator.worst)
        return result | worst | counts | {"diverged": True}

    def _skip_training(self, num_steps: int | None) -> dict[str, Any]:
        """Advances the counters as training would, so that stop conditions are still met."""
        position = self.state.position
        per_epoch = self.train_loader.count(position.epoch, Cursor())
        self.state.position = position.skipped(num_steps, per_epoch)
        self.train_loader.close_epoch()
        return self._facts(samples=0, batches=0, elapsed_s=0.0)

    @contextmanager
    def _watching(self, steps: TrainingSteps) -> Iterator[None]:
        """Around an operator's own steps."""
        strategy = self._strategy
        needs_step = [
            *["max_grad_norm"] * (strategy.settings.max_grad_norm is not None),
            *["scheduler_step_freq='update'"] * self.state.schedule.follows("update"),
        ]
        before = (
            health.weight_norms(strategy.models) if needs_step and not strategy.updates else None
        )
        is_fresh = not self.train_loader.source.is_prebatched
        steps.user_steps = UserSteps(self.state, self._weights, is_fresh)
        with steps.user_steps.watching():
            yield
        if before and not strategy.updates and before != health.weight_norms(strategy.models):
            raise SettingsError(
                f"{needs_step[0]} acts in optimizer.step(), but the operator changes the weights "
                "without calling it. Do that work in your own step, and leave the setting out."
            )

    def _run(
        self, hook: Callable[..., Any], steps: Steps, info: Mapping[str, Any], training: bool
    ) -> dict[str, Any]:
        state, comm = self.state, self._strategy.comm
        state.modes.set(training)
        # For what a loop draws before its first batch.
        rank = comm.rank if state.virtual is None else 0
        seed_all(derive_seed("loop", state.seed, state.position.global_step, rank))
        self.steps = steps
        try:
            with state.running_loop():
                with torch.set_grad_enabled(training), self._strategy.precision.autocast():
                    returned = hook(steps, dict(info))
                if isinstance(steps, TrainingSteps):
                    steps.finish_step()
        finally:
            self.steps = None
        return dict(plain(checked_metrics(returned, hook.__name__)))

    def _facts(self, samples: int, batches: int, elapsed_s: float) -> dict[str, Any]:
        """The keys of a training result that do not come from the operator."""
        state, comm = self.state, self._strategy.comm
        return {
            "train_samples": samples,
            "train_batches": batches,
            "epoch": state.position.epoch,
            "global_step": state.position.global_step,
            **state.schedule.values_in_use(),
            "batch_size": self.train_loader.batch_size or round(samples / max(batches, 1)),
            "num_workers": comm.size,
            "backend": comm.backend,
            "seed": state.seed,
            "samples_per_s": samples / elapsed_s if samples else 0.0,
            "time_train_s": elapsed_s,
            "diverged": state.diverged,
        }


def _merged(returns: Any, samples: Any, prefix: str) -> dict[str, Any]:
    return prefixed(merge_loop_results(list(zip(returns, samples, strict=True))), prefix)
