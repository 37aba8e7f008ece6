"""`TrainState`: all that a run has learned and where it stands, and the rule for loading it.

The checkpoint decides what was learned; the current config decides the hyperparameters.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tune_sgd.checkpoint.encoding import decode, encode, split_config
from tune_sgd.checkpoint.file import common_fields
from tune_sgd.checkpoint.weights import bare_name
from tune_sgd.data.position import Position
from tune_sgd.errors import CheckpointError
from tune_sgd.training.components import Components
from tune_sgd.training.schedule import Schedule, by_place

#: What a `TrainState` adds to a checkpoint's common fields.
FIELDS = (
    *("optimizers", "optimizer_classes", "optimizer_parameters", "schedulers", "schedule"),
    *("scaler", "operator", "position"),
)
#: For each optimizer and each of its groups, the names of the parameters.
_Names = list[list[list[str]]]

# What an optimizer expects in its state once an option is on, but creates only in its first step.
_STATE_FOR_OPTION = {
    (torch.optim.Adam, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.AdamW, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.RMSprop, "centered"): "grad_avg",
    (torch.optim.RMSprop, "momentum"): "momentum_buffer",
}


class Step(NamedTuple):
    """The batch that this rank is working on."""

    batch: Any = None
    size: int = 0
    #: The samples that count: 0 for a padding batch.
    samples: int = 0
    #: What its loss is a mean over.
    weight: float = 0.0
    #: The place of its global batch in the epoch.
    batch_idx: int = 0


class TrainState:
    def __init__(self, components: Components, config: Mapping[str, Any], seed: int) -> None:
        self.strategy = components.strategy
        self.schedulers = components.schedulers
        #: As the creators got it, whatever an operator adds to its config later.
        self.config = config
        self.seed = seed
        self.position = Position()
        self.step = Step()
        self.diverged = False
        #: The names of all metrics reported so far, which a diverged trial goes on reporting.
        self.metric_keys: dict[str, None] = {}

    def start_schedule(self, frequency: str | None) -> None:
        """Takes the optimizers' options as they are now for those that the config builds."""
        self.schedule = Schedule(self.strategy.optimizers, self.schedulers, frequency)

    def state_dict(self, wanted: bool, operator: Any = None) -> dict[str, Any] | None:
        """Collective. A whole checkpoint, on the rank where it is `wanted`."""
        optimizers = self.strategy.optimizer_states()
        models = self.strategy.model_states(wanted)
        if not wanted:
            return None
        return common_fields(models, self.seed, self.config, self.diverged, self.metric_keys) | {
            "optimizers": encode(optimizers, "An optimizer's state_dict()"),
            "optimizer_classes": self._classes(),
            "optimizer_parameters": self._names(),
            "schedulers": self.schedule.scheduler_states(),
            "schedule": self.schedule.state_dict(),
            "scaler": self.strategy.precision.scaler.state_dict(),
            "position": self.position.state_dict(),
            "operator": encode(operator, "The operator's state_dict()"),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], data_per_rank: bool = False, after_weights: Any = None
    ) -> None:
        """Changes nothing if it raises, unless there is an `after_weights` to call."""
        self.strategy.check_model_states(state["models"])
        if state["optimizer_classes"] != self._classes():
            raise CheckpointError(
                f"it was trained by {', '.join(state['optimizer_classes'])}, but this run uses "
                f"{', '.join(self._classes())}. To keep only the weights, return "
                "load_model(path, ...) from model_creator"
            )
        if after_weights is None:
            self._load_schedule(state)
            self.strategy.load_model_states(state["models"])
        else:
            # The operator comes before the optimizers, so that it can add groups to them.
            self.strategy.load_model_states(state["models"])
            after_weights()
            self._load_schedule(state)
        saved = state["optimizers"], state["optimizer_parameters"]
        pairs = zip(self.strategy.optimizers, self._names(), *saved, strict=True)
        self.strategy.load_optimizer_states([_with_saved_state(*each) for each in pairs])
        if state["scaler"]:
            self.strategy.precision.scaler.load_state_dict(state["scaler"])
        comm = self.strategy.comm
        cursors = comm.size if data_per_rank else 1
        self.position = Position.from_state_dict(state["position"], comm.rank, cursors)
        self.seed, self.diverged = state["seed"], state["diverged"]
        self.metric_keys = dict.fromkeys(state["metric_keys"])

    def _classes(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.strategy.optimizers]

    def _names(self) -> _Names:
        names = {
            parameter: f"{index}:{bare_name(name)}"
            for index, model in enumerate(self.strategy.models)
            for name, parameter in model.named_parameters()
        }
        optimizers = (optimizer.param_groups for optimizer in self.strategy.optimizers)
        return [[[names[p] for p in group["params"]] for group in each] for each in optimizers]

    def _load_schedule(self, state: Mapping[str, Any]) -> None:
        config, omitted = split_config(self.config)
        names, saved_names = self._names(), state["optimizer_parameters"]
        same_config = config == state["config"]
        if same_config and [len(groups) for groups in names] < [len(g) for g in saved_names]:
            raise CheckpointError(
                "its optimizer has parameter groups that this run lacks. If the operator adds "
                "groups during training, add them again in its load_state_dict"
            )
        unchanged = same_config and not omitted and names == saved_names
        is_whole = None not in state["schedulers"]
        if unchanged and is_whole and self.schedule.was_built_like(state["schedule"]):
            groups = by_place(each["param_groups"] for each in state["optimizers"])
            self.schedule.resume(state["schedule"], groups, state["schedulers"])
            return
        position = state["position"]
        steps = {"batch": position["global_step"], "epoch": position["epoch"]}
        with self.schedule.undone_on_error():
            ancestors = _ancestors(names, saved_names)
            self.schedule.replay(state["schedule"], state["schedulers"], ancestors, steps)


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
    optimizer: Optimizer, names: list[list[str]], saved: Any, saved_names: list[list[str]]
) -> dict[str, Any]:
    """A state_dict with the optimizer's own options, and the saved state of each parameter."""
    # Matched by name, since a config may regroup or freeze parameters.
    saved_ids = [number for group in saved["param_groups"] for number in group["params"]]
    id_of = dict(zip((name for group in saved_names for name in group), saved_ids, strict=True))
    states: dict[Any, Any] = {k: decode(v) for k, v in saved["state"].items() if isinstance(k, str)}
    groups, count = [], 0
    for group, group_names in zip(optimizer.param_groups, names, strict=True):
        ids = list(range(count, count + len(group_names)))
        count += len(ids)
        groups.append({**group, "params": ids})
        for number, name, parameter in zip(ids, group_names, group["params"], strict=True):
            if saved["state"].get(id_of.get(name)):
                states[number] = own = decode(saved["state"][id_of[name]])
                for (kind, option), key in _STATE_FOR_OPTION.items():
                    if isinstance(optimizer, kind) and group[option] and key not in own:
                        own[key] = torch.zeros_like(parameter)
            elif type(optimizer) is torch.optim.Adagrad:
                # The one optimizer that creates its state as it is built.
                start = torch.full_like(parameter, group["initial_accumulator_value"])
                states[number] = {"step": torch.tensor(0.0), "sum": start}
    extras = {key: decode(v) for key, v in saved.items() if key not in ("state", "param_groups")}
    return {**extras, "state": states, "param_groups": groups}
