"""One training run on one rank: what the creators built, and the calls that advance it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.metrics import loss_diverged, merge_loop_results, plain, prefixed
from tune_sgd.replica import health
from tune_sgd.replica.buffers import Buffers
from tune_sgd.replica.data.creation import Data
from tune_sgd.replica.data.feed import Feed
from tune_sgd.replica.data.pieces import Piece
from tune_sgd.replica.data.source import describe
from tune_sgd.replica.defaults import Defaults, checked_metrics
from tune_sgd.replica.operator import TrainingOperator, overrides
from tune_sgd.replica.parts import build_parts
from tune_sgd.replica.position import Position
from tune_sgd.replica.schedule import Schedule
from tune_sgd.replica.steps import Step, TrainingSteps, ValidationSteps
from tune_sgd.seeding import derive_seed, seed_all
from tune_sgd.settings import Plan
from tune_sgd.sync.group import Group
from tune_sgd.sync.strategies import make_sync
from tune_sgd.timeline import Timeline


class Run:
    """Building one is collective, and so are `train` and `validate`."""

    def __init__(
        self,
        plan: Plan,
        code: Mapping[str, Any],
        config: dict[str, Any],
        data: Data,
        group: Group,
        timeline: Timeline,
    ) -> None:
        self.seed = plan.seed
        self.settings = plan.step
        self.config = config
        #: The config as the creators got it, whatever an operator adds to it later.
        self.given_config = dict(config)
        self.timeline = timeline
        self.position = Position()
        self.step = Step()
        self.diverged = False
        #: The names of all metrics reported so far, which a diverged trial goes on reporting.
        self.metric_keys: dict[str, None] = {}
        #: The loop that is running, for the progress bar.
        self.steps: TrainingSteps | ValidationSteps | None = None
        self._pieces: Iterator[Piece] | None = None

        seed_all(plan.seed, group.device)
        self.parts = parts = build_parts(code, config, group)
        self.buffers = Buffers(parts.models)
        operator_class = code.get("training_operator_cls", TrainingOperator)
        own_steps = overrides(operator_class, "train_batch", "train_epoch")
        self.sync = make_sync(parts.models, parts.optimizers, group, plan.step, timeline, own_steps)
        self._build_feeds(plan, data, code.get("dataloader_config", {}))

        self.operator: TrainingOperator = operator_class()
        self.defaults = Defaults(self)
        self.operator._tune_sgd = self
        self.operator.config = config
        given = parts.criterion is not None
        self.operator.criterion = parts.criterion if given else self.defaults.fallback_criterion
        seed_all(derive_seed("setup", plan.seed), group.device)
        self.operator.setup(config)
        self._built_in_eval = [model for model in parts.models if not model.training]
        if own_steps:
            self.sync.watch_user_steps(operator_class.__name__)

        self.schedule = Schedule(parts.optimizers, parts.schedulers, plan.step.scheduler_step_freq)
        if self.schedule.needs_validation and self.validation_feed is None:
            raise SettingsError(
                "The scheduler steps after each validation, but there is no validation data. "
                "Return (train, validation) from data_creator, or change scheduler_step_freq."
            )

    @property
    def group(self) -> Group:
        return self.sync.group

    def pieces(self) -> Iterator[Piece]:
        """The rest of the epoch. It stays open between calls, with its loader subprocesses."""
        if self._pieces is None:
            self._pieces = self.train_feed.read(self.position.epoch, self.position.cursor)
        return self._pieces

    def move_to(self, position: Position) -> None:
        self.position = position
        self._pieces = None

    def stop_loading(self) -> None:
        """Ends the loader subprocesses. Reading goes on from the position when it is needed."""
        self._pieces = None
        for feed in (self.train_feed, self.validation_feed):
            if feed is not None:
                feed.restart()

    def end_epoch(self) -> None:
        self.position.end_epoch()
        self._pieces = None
        self.schedule.tick("epoch")

    def train(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        steps = TrainingSteps(self, num_steps)
        returned = self._loop(self.operator.train_epoch, steps, info, training=True)
        steps.finish_step()
        self.buffers.share(self.group)
        norms = health.weight_norms(self.parts.models)
        ranks = self.group.gather((returned, steps.samples, norms, self.position.cursor))
        if self.train_feed.per_rank:
            self.position.rank_cursors = [rank[3] for rank in ranks]
        metrics = self._merge(ranks, "train_")
        finite = health.weights_are_finite([rank[2] for rank in ranks], self.parts.models)
        self.diverged = not finite or loss_diverged(metrics.get("train_loss"))
        samples = sum(rank[1] for rank in ranks)
        return metrics | self.training_facts(samples, steps.batches, time.perf_counter() - start)

    def training_facts(self, samples: int, batches: int, elapsed_s: float) -> dict[str, Any]:
        return {
            "train_samples": samples,
            "train_batches": batches,
            "epoch": self.position.epoch,
            "global_step": self.position.global_step,
            **self.schedule.values_in_use(),
            "batch_size": self.train_feed.batch_size or round(samples / max(batches, 1)),
            "num_workers": self.group.size,
            "backend": self.group.backend,
            "seed": self.seed,
            "samples_per_s": samples / elapsed_s if samples else 0.0,
            "time_train_s": elapsed_s,
            "diverged": self.diverged,
        }

    def validate(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        if self.validation_feed is None:
            raise SettingsError(
                "There is no validation data. Return (train, validation) from data_creator."
            )
        start = time.perf_counter()
        steps = ValidationSteps(self, self.validation_feed, num_steps)
        returned = self._loop(self.operator.validate, steps, info, training=False)
        ranks = self.group.gather((returned, steps.samples, steps.batches))
        if not any(rank[2] for rank in ranks) and not overrides(type(self.operator), "validate"):
            raise self.validation_feed.empty_error()
        metrics = self._merge(ranks, "val_")
        if not self.diverged:
            self.schedule.tick("validation", metrics.get("val_loss"))
        samples = sum(rank[1] for rank in ranks)
        return metrics | {"val_samples": samples, "time_val_s": time.perf_counter() - start}

    def _loop(
        self,
        hook: Callable[..., Any],
        steps: TrainingSteps | ValidationSteps,
        info: Mapping[str, Any],
        training: bool,
    ) -> dict[str, Any]:
        for model in self.parts.models:
            # One that is frozen and was put in eval mode, such as a teacher, is meant to stay so.
            frozen = model in self._built_in_eval and not any(
                p.requires_grad for p in model.parameters()
            )
            model.train(training and not frozen)
        # For what a loop draws before its first batch.
        seed = derive_seed("loop", self.seed, self.position.global_step, self.group.rank)
        seed_all(seed, self.group.device)
        self.steps = steps
        try:
            with torch.set_grad_enabled(training), self.sync.autocast():
                returned = hook(steps, dict(info))
        finally:
            self.steps, self.step = None, Step()
        return dict(plain(checked_metrics(returned, hook.__name__)))

    def _merge(self, ranks: list[Any], prefix: str) -> dict[str, Any]:
        metrics = prefixed(merge_loop_results([rank[:2] for rank in ranks]), prefix)
        self.metric_keys.update(dict.fromkeys(metrics))
        return metrics

    def _build_feeds(self, plan: Plan, data: Data, loader_config: Mapping[str, Any]) -> None:
        group, settings = self.group, plan.data
        source = describe(data.train, "training", settings, loader_config, group.rank, group.size)
        least = 2 if self.buffers.has_batch_norm else 1
        self.train_feed = Feed(source, group, settings.shard_data, plan.seed, least)
        self.validation_feed = None
        if data.validation is not None:
            settings = dataclasses.replace(settings, batch_size=self.train_feed.batch_size)
            source = describe(
                data.validation, "validation", settings, loader_config, group.rank, group.size
            )
            # Seeded by data_seed, so that every trial is scored on the same samples.
            self.validation_feed = Feed(source, group, settings.shard_data, settings.data_seed, 1)
