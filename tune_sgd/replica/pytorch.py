"""The worker behind `PyTorchTrainer` and `PyTorchTrainable`."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Mapping
from typing import Any

from tune_sgd.checkpoint import revived, storable, weights_of
from tune_sgd.errors import CheckpointError, SettingsError
from tune_sgd.metrics import loss_diverged
from tune_sgd.parcel import Parcel
from tune_sgd.replica import divergence
from tune_sgd.replica.data.creation import Data, DataCache
from tune_sgd.replica.operator import overrides
from tune_sgd.replica.position import Position
from tune_sgd.replica.run import Run
from tune_sgd.replica.state import Learner
from tune_sgd.replica.worker import Saved, Worker, read_saved
from tune_sgd.settings import Plan
from tune_sgd.sync.group import Group


class PyTorchWorker(Worker):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._cache = DataCache()
        self._run: Run | None = None
        self._rebuild: Callable[[int], Run] | None = None

    @property
    def run(self) -> Run:
        assert self._run is not None, "build comes first"
        return self._run

    def build(self, plan: Plan, saved: Saved | None) -> None:
        state = None if saved is None else read_saved(saved)
        code, config = plan.open_code(), plan.open_config()
        data = self._cache.get(plan, code, config, (self.group.rank, self.group.size))
        self._rebuild = lambda seed: self._new_run(plan, seed, plan.open_code(), data)
        self._run = self._new_run(plan, plan.seed if state is None else state["seed"], code, data)
        if state is not None:
            _load(self._run, state)

    def close(self) -> None:
        self.detach()
        self._run = self._rebuild = None

    def attach(self, group: Group) -> None:
        super().attach(group)
        if self._run is not None:
            self._run.sync.attach(group)

    def detach(self) -> None:
        if self._run is not None:
            self._run.sync.detach()
            # They are forks, with copies of the group's sockets.
            self._run.stop_loading()

    def train(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        return self.run.train(num_steps, info)

    def validate(self, num_steps: int | None, info: Mapping[str, Any]) -> dict[str, Any]:
        return self.run.validate(num_steps, info)

    def iterate(self, num_steps: int | None, validation_steps: int | None) -> dict[str, Any]:
        """One result of a trial: some training, then validation."""
        run = self.run
        if run.diverged:
            result = divergence.skip_training(run, num_steps)
        else:
            result = run.train(num_steps, {})
        if run.validation_feed is None:
            result["time_val_s"] = 0.0
        elif run.diverged:
            divergence.learn_validation_keys(run, validation_steps)
            result.update(val_samples=0, time_val_s=0.0)
        else:
            result.update(run.validate(validation_steps, {}))
            run.diverged = loss_diverged(result.get("val_loss"))
        return divergence.with_stand_ins(run, result) if run.diverged else result

    def update_scheduler(self, metric: float | None) -> None:
        schedule = self.run.schedule
        if not schedule.schedulers or schedule.frequency != "manual":
            raise SettingsError(
                "update_scheduler needs a scheduler_creator and scheduler_step_freq='manual', but "
                f"there are {len(schedule.schedulers)} schedulers and scheduler_step_freq="
                f"{schedule.frequency!r}."
            )
        schedule.tick("manual", metric)

    def call_with_operator(self, function: Parcel) -> bytes:
        return function.dumps(function.open()(self.run.operator))

    def model_recipe(self) -> tuple[list[dict[str, Any]], int, dict[str, Any]] | None:
        """From rank 0, the weights, and the seed and config that the models were built with."""
        if self.group.rank:
            return None
        run = self.run
        return [weights_of(model) for model in run.parts.models], run.seed, run.given_config

    def progress(self) -> tuple[int, int | None] | None:
        steps = None if self._run is None else self._run.steps
        return None if steps is None else (steps.batches, steps.length)

    def state(self, wanted: bool) -> dict[str, Any] | None:
        run = self.run
        operator_state = run.operator.state_dict()
        optimizer_states = run.sync.optimizer_states()
        if not wanted:
            return None
        return _learner(run).state_dict(optimizer_states, run.seed, run.position) | {
            "operator": storable(operator_state, "The operator's state_dict()"),
            "diverged": run.diverged,
            "metric_keys": list(run.metric_keys),
        }

    def load(self, saved: Saved) -> None:
        """Loads a checkpoint into the run, which stays as it was if that fails."""
        state, run = read_saved(saved), self.run
        # The seed may have shaped more than the weights, and the user's code cannot be undone.
        if state["seed"] != run.seed or overrides(type(run.operator), "load_state_dict"):
            assert self._rebuild is not None
            run = self._rebuild(state["seed"])
        _load(run, state)
        if run is not self._run:
            self.detach()
            self._run = run
            # The old run is full of cycles, and would keep a second copy of the model.
            gc.collect()

    def _new_run(self, plan: Plan, seed: int, code: Mapping[str, Any], data: Data) -> Run:
        config = plan.open_config() | dict(data.additions)
        plan = dataclasses.replace(plan, seed=seed)
        return Run(plan, code, config, data, self.group, self.timeline)


def _learner(run: Run) -> Learner:
    return Learner(run.sync, run.schedule, run.given_config)


def _load(run: Run, state: Mapping[str, Any]) -> None:
    def load_operator() -> None:
        try:
            run.operator.load_state_dict(revived(state["operator"]))
        except Exception as error:
            name = type(run.operator).__name__
            raise CheckpointError(f"{name}.load_state_dict raised {error!r}") from error

    has_state = overrides(type(run.operator), "load_state_dict")
    if state["operator"] and not has_state:
        raise CheckpointError(
            f"it holds an operator's state, but {type(run.operator).__name__} has no "
            "load_state_dict to take it. Use the operator that saved it, or add that method"
        )
    _learner(run).load_state_dict(state, load_operator if has_state else None)
    cursors = run.group.size if run.train_feed.per_rank else 1
    run.move_to(Position.from_state_dict(state["position"], run.group.rank, cursors))
    run.diverged = state["diverged"]
    run.metric_keys = dict.fromkeys(state["metric_keys"])
