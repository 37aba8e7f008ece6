"""`TrainState`: all that a run has learned and where it stands, and the rule for loading it.

The checkpoint decides what was learned; the current config decides the hyperparameters.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tune_sgd.checkpoint.attributes import LearnedAttributes
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.checkpoint.file import SavedConfig, common_fields
from tune_sgd.checkpoint.weights import bare_name, check_weights
from tune_sgd.data.position import Position
from tune_sgd.errors import CheckpointError
from tune_sgd.strategies.base import Strategy
from tune_sgd.training import optimizer_state
from tune_sgd.training.evaluation_watcher import EvaluationWatcher
from tune_sgd.training.known_data import KnownData
from tune_sgd.training.modes import Modes
from tune_sgd.training.module_values import ModuleValues
from tune_sgd.training.optimizer_state import GroupNames, has_own_layout, is_stock
from tune_sgd.training.results import Moment, Result, ResultBuilder, Work, facts
from tune_sgd.training.schedule import Schedule, by_place
from tune_sgd.utils import dtensors
from tune_sgd.utils.seeding import seed_all, step_seed

#: What a `TrainState` adds to a checkpoint's common fields.
FIELDS = (
    *("optimizers", "optimizer_classes", "optimizer_parameters", "schedulers", "schedule"),
    *("scaler", "operator", "position"),
)


class TrainState:
    """The strategy holds the models and optimizers. Add all, and then call `finish_building`."""

    def __init__(
        self, strategy: Strategy, config: SavedConfig, seed: int, results: ResultBuilder
    ) -> None:
        self.strategy = strategy
        self.results = results
        self.schedulers: list[Any] = []
        self.seed = seed
        self.position = Position()
        self.data = KnownData()
        self.scored = EvaluationWatcher(strategy)
        self._config = config

    def finish_building(
        self, frequency: str | None, criterion: Any = None, operator: Any = None
    ) -> None:
        """Collective. The objects' current values are the baseline that a restore compares with."""
        strategy = self.strategy
        strategy.follow_optimizers()
        strategy.buffers.watch(None if is_stock(criterion) else criterion)
        self.modes = Modes(strategy.models)
        self.module_values = ModuleValues(strategy, [*self.schedulers, criterion], operator)
        self.schedule = Schedule(strategy.optimizers, self.schedulers, frequency)
        strategy.before_update = self.schedule.note_use
        strategy.after_update = self.schedule.tick_update

        roots: dict[str, tuple[Any, Any]] = {}
        if hasattr(criterion, "__dict__") and not is_stock(criterion):
            roots["criterion"] = criterion, ()
        for index, optimizer in enumerate(strategy.optimizers):
            if not is_stock(optimizer):
                roots[f"optimizer {index}"] = (
                    optimizer,
                    () if has_own_layout(optimizer) else ["state"],
                )
        for index, saved in self.schedule.incomplete_states().items():
            roots[f"scheduler {index}"] = self.schedulers[index], saved
        others = [
            *torch.nn.ModuleList(strategy.models).modules(),
            *strategy.optimizers,
            *self.schedulers,
        ]
        self._attributes = {
            name: LearnedAttributes(root, others, self.names(), skip)
            for name, (root, skip) in roots.items()
        }

    @property
    def moment(self) -> Moment:
        return Moment(self.position.epoch, self.position.global_step)

    def facts(self, work: Work) -> Result:
        return facts(work, self.strategy.comm, self.seed, self.schedule.values_in_use())

    def seed_step(self, rank: int) -> None:
        seed_all(step_seed(self.seed, self.position.global_step, rank))

    @property
    def can_load_in_place(self) -> bool:
        """False if the run has objects of the user's that only building them again can reset."""
        has_learned = any(each.changed(self.names()) for each in self._attributes.values())
        is_plain = (
            all(map(is_stock, self.strategy.optimizers)) and not self.schedule.incomplete_states()
        )
        has_learned = has_learned or bool(self.module_values.changed())
        return is_plain and not has_learned and not self.strategy.buffers.changed()

    def state_dict(self, wanted: bool, operator: Any) -> dict[str, Any] | None:
        """Collective. A whole checkpoint, on the rank where it is `wanted`."""
        strategy = self.strategy
        optimizers = strategy.optimizer_states()
        models = strategy.model_states(wanted)
        module_values = self.module_values.state_dict()
        if not wanted:
            return None
        names = self.names()
        learned = {name: each.changed(names) for name, each in self._attributes.items()} | {
            "parameters": {names[p]: p.detach().cpu() for p in strategy.loose_parameters()},
            "gradients": {
                names[p]: encode(p.grad, "") for p in strategy.with_pending_gradients(names)
            },
            "modes": self.modes.changed(),
            "module_values": module_values,
            "data": self.data.state_dict(),
        }
        results = self.results
        return common_fields(models, self.seed, self._config, results.diverged, results.keys) | {
            "optimizers": encode(optimizers, "An optimizer's state_dict()"),
            "optimizer_classes": self._classes(),
            "optimizer_parameters": self._group_names(),
            "schedulers": self.schedule.scheduler_states(),
            "schedule": self.schedule.state_dict(),
            "scaler": strategy.precision.scaler.state_dict(),
            "position": self.position.state_dict(),
            "operator": encode(operator, "The operator's state_dict()", exact=True),
            "changed_buffers": strategy.buffers.changed(),
            "model_attributes": self.module_values.for_inference(module_values),
            "learned": {name: part for name, part in learned.items() if part},
        }

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        data_per_rank: bool = False,
        after_weights: Callable[[], None] | None = None,
    ) -> None:
        """Collective. If it raises, a state that `can_load_in_place` is as it was.

        That does not hold with `after_weights`, which runs before the optimizers are loaded, so
        that an operator can add groups to them.
        """
        strategy = self.strategy
        learned = state.get("learned", {})
        changed = state.get("changed_buffers", ())
        same_config = self._config == (state["config"], state["config_omitted"])
        # A value that the checkpoint omits, such as a class, may have been mutated.
        self.data.check(learned.get("data", ()), same_config and not self._config[1])
        check_weights(strategy.models, state["models"], changed)
        if state["optimizer_classes"] != self._classes():
            raise CheckpointError(
                f"it was trained by {', '.join(state['optimizer_classes'])}, but this run uses "
                f"{', '.join(self._classes())}. To keep only the weights, call "
                "load_model(path, ...) where you build the model"
            )
        if after_weights is None:
            self._load_schedule(state)
        strategy.load_model_states(state["models"], changed)
        self.modes.load(learned.get("modes", {}))
        if after_weights is not None:
            after_weights()
            self._load_schedule(state)
        strategy.follow_optimizers()
        with optimizer_state.keeping_options(strategy.optimizers):
            fitted = [optimizer_state.fitted(*each) for each in self._with_saved_optimizers(state)]
            strategy.load_optimizer_states(fitted)
        self._load_learned(learned, same_config)
        if state["scaler"]:
            strategy.precision.scaler.load_state_dict(state["scaler"])
        cursors = strategy.comm.size if data_per_rank else 1
        self.position = Position.from_state_dict(state["position"], strategy.comm.rank, cursors)
        self.seed = state["seed"]
        self.results.diverged = state["diverged"]
        self.results.keys = dict.fromkeys(state["metric_keys"])

    def _load_learned(self, learned: Mapping[str, Any], same_config: bool) -> None:
        names = self.names()
        for name, attributes in self._attributes.items():
            # Under another config, a scheduler is where the replay of its steps has left it.
            if not name.startswith("scheduler") or (same_config and self.schedule.is_as_saved):
                attributes.load(learned.get(name, {}), names)
        self.module_values.load_state_dict(learned.get("module_values", []), same_config)
        gradients = learned.get("gradients", {})
        for parameter, name in names.items():
            if name in learned.get("parameters", {}):
                parameter.detach().copy_(learned["parameters"][name])
            pending = gradients.get(name) if parameter.requires_grad else None
            parameter.grad = None if pending is None else dtensors.sharded_like(pending, parameter)
        self.strategy.keeps_gradients = bool(gradients)

    def _classes(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.strategy.optimizers]

    def names(self) -> dict[torch.Tensor, str]:
        names: dict[torch.Tensor, str] = {
            parameter: f"{index}:{bare_name(name)}"
            for index, model in enumerate(self.strategy.models)
            for name, parameter in model.named_parameters()
        }
        return names | {p: f"loose:{n}" for n, p in enumerate(self.strategy.loose_parameters())}

    def _group_names(self) -> list[GroupNames]:
        names = self.names()
        optimizers = (optimizer.param_groups for optimizer in self.strategy.optimizers)
        return [[[names[p] for p in group["params"]] for group in each] for each in optimizers]

    def _with_saved_optimizers(self, state: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        saved = state["optimizers"], state["optimizer_parameters"]
        return list(zip(self.strategy.optimizers, self._group_names(), *saved, strict=True))

    def _load_schedule(self, state: Mapping[str, Any]) -> None:
        names = self._group_names()
        saved_names = state["optimizer_parameters"]
        same_config = self._config[0] == state["config"]
        if same_config and [len(groups) for groups in names] < [len(g) for g in saved_names]:
            raise CheckpointError(
                "its optimizer has parameter groups that this run lacks. If the operator adds "
                "groups during training, add them again in its load_state_dict"
            )
        for each in self._with_saved_optimizers(state):
            optimizer_state.check_fit(*each)
        shapes = {name: parameter.shape for parameter, name in self.names().items()}
        for name, values in state.get("learned", {}).get("parameters", {}).items():
            if shapes.get(name, values.shape) != values.shape:
                raise CheckpointError("a parameter outside the models has another shape in it")
        saved = decode(state["schedule"])
        if "options" not in saved:
            saved["options"] = by_place(
                decode(each["param_groups"]) for each in state["optimizers"]
            )
        position = state["position"]
        steps = {"batch": position["global_step"], "epoch": position["epoch"]}
        steps["update"] = saved.get("updates", steps["batch"])
        unchanged = same_config and not self._config[1] and names == saved_names
        ancestors = _ancestors(names, saved_names)
        self.schedule.load(saved, state["schedulers"], unchanged, ancestors, steps)


def _ancestors(
    names: list[GroupNames], saved_names: list[GroupNames]
) -> dict[tuple[int, int], tuple[int, int]]:
    """For each parameter group, the saved one that held its first parameter."""
    ancestors = {}
    for index, (groups, saved_groups) in enumerate(zip(names, saved_names, strict=True)):
        homes = {name: number for number, group in enumerate(saved_groups) for name in group}
        for number, group in enumerate(groups):
            if group and group[0] in homes:
                ancestors[index, number] = (index, homes[group[0]])
    return ancestors
