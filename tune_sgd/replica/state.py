"""Saving models, optimizers and schedulers, and the rule for loading them.

The checkpoint decides what was learned; the current config decides the hyperparameters.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from tune_sgd import checkpoint
from tune_sgd.checkpoint import revived, storable
from tune_sgd.errors import CheckpointError
from tune_sgd.replica.position import Position
from tune_sgd.replica.schedule import Options, Schedule
from tune_sgd.sync.base import Sync

#: For each optimizer and each of its groups, the names of the parameters.
_Names = list[list[list[str]]]

# What an optimizer expects in its state once an option is on, but creates only in its first step.
_STATE_FOR_OPTION = {
    (torch.optim.Adam, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.AdamW, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.RMSprop, "centered"): "grad_avg",
    (torch.optim.RMSprop, "momentum"): "momentum_buffer",
}


@dataclass(frozen=True)
class Learner:
    """A run's models, optimizers and schedulers, and the config that they were built from."""

    sync: Sync
    schedule: Schedule
    config: Mapping[str, Any]

    def state_dict(
        self, optimizer_states: list[dict[str, Any]], seed: int, position: Position
    ) -> dict[str, Any]:
        """A whole checkpoint, with nothing in the fields that belong to an operator."""
        config, omitted = checkpoint.split_config(self.config)
        return {
            checkpoint.FORMAT_KEY: checkpoint.FORMAT_VERSION,
            "models": [checkpoint.weights_of(model) for model in self.sync.models],
            "optimizers": storable(optimizer_states, "An optimizer's state_dict()"),
            "optimizer_classes": self._classes(),
            "optimizer_parameters": self._names(),
            "schedulers": self.schedule.scheduler_states(),
            "schedule": self.schedule.state_dict(),
            "scaler": self.sync.scaler.state_dict(),
            "seed": seed,
            "position": position.state_dict(),
            "config": config,
            "config_omitted": omitted,
            "operator": {},
            "diverged": False,
            "metric_keys": [],
        }

    def load_state_dict(
        self, state: Mapping[str, Any], after_weights: Callable[[], None] | None = None
    ) -> None:
        """Changes nothing if it raises, unless there is an `after_weights` to call."""
        checkpoint.check_weights(self.sync.models, state["models"])
        if state["optimizer_classes"] != self._classes():
            raise CheckpointError(
                f"it was trained by {', '.join(state['optimizer_classes'])}, but this run uses "
                f"{', '.join(self._classes())}. To keep only the weights, return "
                "load_model(path, ...) from model_creator"
            )
        if after_weights is None:
            self._load_schedule(state)
            checkpoint.load_weights(self.sync.models, state["models"])
        else:
            # The operator comes before the optimizers, so that it can add groups to them.
            checkpoint.load_weights(self.sync.models, state["models"])
            after_weights()
            self._load_schedule(state)
        self.sync.load_optimizer_states(
            [
                _with_saved_state(*each)
                for each in zip(
                    self.sync.optimizers,
                    self._names(),
                    state["optimizers"],
                    state["optimizer_parameters"],
                    strict=True,
                )
            ]
        )
        if state["scaler"]:
            self.sync.scaler.load_state_dict(state["scaler"])

    def _classes(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.sync.optimizers]

    def _names(self) -> _Names:
        names = {
            parameter: f"{index}:{checkpoint.bare_name(name)}"
            for index, model in enumerate(self.sync.models)
            for name, parameter in model.named_parameters()
        }
        return [
            [
                [names[parameter] for parameter in group["params"]]
                for group in optimizer.param_groups
            ]
            for optimizer in self.sync.optimizers
        ]

    def _load_schedule(self, state: Mapping[str, Any]) -> None:
        config, omitted = checkpoint.split_config(self.config)
        names, saved_names = self._names(), state["optimizer_parameters"]
        same_config = config == state["config"]
        if same_config and [len(groups) for groups in names] < [len(g) for g in saved_names]:
            raise CheckpointError(
                "its optimizer has parameter groups that this run lacks. If the operator adds "
                "groups during training, add them again in its load_state_dict"
            )
        unchanged = same_config and not omitted and names == saved_names
        if (
            unchanged
            and None not in state["schedulers"]
            and self.schedule.was_built_like(state["schedule"])
        ):
            self.schedule.resume(
                state["schedule"], _groups(state["optimizers"]), state["schedulers"]
            )
            return
        position = state["position"]
        steps = {"batch": position["global_step"], "epoch": position["epoch"]}
        with self.schedule.undone_on_error():
            self.schedule.replay(
                state["schedule"], state["schedulers"], _ancestors(names, saved_names), steps
            )


def _groups(optimizer_states: list[dict[str, Any]]) -> Options:
    return {
        (index, number): group
        for index, optimizer in enumerate(optimizer_states)
        for number, group in enumerate(optimizer["param_groups"])
    }


def _ancestors(names: _Names, saved_names: _Names) -> dict[tuple[int, int], tuple[int, int]]:
    """For each parameter group, the saved one that held its first parameter."""
    ancestors = {}
    for index, (groups, saved_groups) in enumerate(zip(names, saved_names, strict=True)):
        homes = {name: number for number, group in enumerate(saved_groups) for name in group}
        for number, group in enumerate(groups):
            if group and group[0] in homes:
                ancestors[index, number] = (index, homes[group[0]])
    return ancestors


def _with_saved_state(
    optimizer: Optimizer,
    names: list[list[str]],
    saved: Mapping[str, Any],
    saved_names: list[list[str]],
) -> dict[str, Any]:
    """A state_dict with the optimizer's own options, and the saved state of each parameter."""
    # Matched by name, since a config may regroup or freeze parameters.
    saved_ids = [number for group in saved["param_groups"] for number in group["params"]]
    id_of = dict(zip((name for group in saved_names for name in group), saved_ids, strict=True))
    states: dict[Any, Any] = {
        key: revived(value) for key, value in saved["state"].items() if isinstance(key, str)
    }
    groups, count = [], 0
    for group, group_names in zip(optimizer.param_groups, names, strict=True):
        ids = list(range(count, count + len(group_names)))
        count += len(ids)
        groups.append({**group, "params": ids})
        for number, name, parameter in zip(ids, group_names, group["params"], strict=True):
            if saved["state"].get(id_of.get(name)):
                states[number] = own = revived(saved["state"][id_of[name]])
                for (kind, option), key in _STATE_FOR_OPTION.items():
                    if isinstance(optimizer, kind) and group[option] and key not in own:
                        own[key] = torch.zeros_like(parameter)
            elif type(optimizer) is torch.optim.Adagrad:
                # The one optimizer that creates its state as it is built.
                start = torch.full_like(parameter, group["initial_accumulator_value"])
                states[number] = {"step": torch.tensor(0.0), "sum": start}
    extras = {key: revived(v) for key, v in saved.items() if key not in ("state", "param_groups")}
    return {**extras, "state": states, "param_groups": groups}
