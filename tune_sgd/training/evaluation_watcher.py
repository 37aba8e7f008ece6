"""`EvaluationWatcher`: keeps the weights of the latest score, which a checkpoint's may not be.

A loop may evaluate before it trains, or swap a moving average in and out. Whether it will cannot be
known in advance, so the trained weights are copied at each evaluation.
"""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from tune_sgd.checkpoint.stateful import twin_of
from tune_sgd.checkpoint.weights import bare_name, state_of
from tune_sgd.strategies.base import Strategy
from tune_sgd.training import frames
from tune_sgd.training.switches import has_compiled_code
from tune_sgd.utils import dtensors
from tune_sgd.utils.metrics import by_tune_name, is_number

#: With more evaluations than this for one score, they are taken to be a part of training.
_MOST_EVALUATIONS = 3
Weights = list[dict[str, Any]]


class _Evaluation(NamedTuple):
    weights: Weights
    signature: object
    #: The numbers in the user's variables as it began. It cannot have given a score among them.
    numbers: set[float]
    #: Whether it is of a copy, such as a moving average, in a model's place.
    is_of_copy: bool


class EvaluationWatcher:
    """Sees an evaluation by the models' calls without gradients. It does nothing until `begin`."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._models: list[nn.Module] = []
        self._parts: set[nn.Module] = set()
        self._takes_copies = False
        self._weights: Weights | None = None
        self._hook: RemovableHandle | None = None
        self._thread = 0
        self._evaluations: list[_Evaluation] = []
        self._count = 0
        #: Since `watch`: the first part that was evaluated, and whether any part was called.
        self._entry: nn.Module | None = None
        self._was_called = False
        #: Set inside a training batch, where a call in train mode is no evaluation.
        self._in_batch = False
        #: Set while a loader of validation data is read, where every call is one.
        self.is_validating = False

    def begin(self, models: Sequence[nn.Module], takes_copies: bool) -> None:
        """`models` are what `load_model` gives. If it `takes_copies`, one may stand in for them."""
        # Only rank 0 writes checkpoints.
        if self._strategy.is_sharded or not self._strategy.comm.rank:
            self._models = list(models)
            self._parts = set(nn.ModuleList(models).modules())
            self._takes_copies = takes_copies

    def end(self) -> None:
        """Undoes `begin`."""
        self.rest()
        self.forget()
        self._models = []

    def watch(self, in_batch: bool = False) -> None:
        """Looks out for evaluations. That slows each module's call, so `rest` while training."""
        self._in_batch = in_batch
        self.is_validating = False
        self._entry = None
        self._was_called = False
        if not self._models or self._count > _MOST_EVALUATIONS or self._is_hook_unsafe():
            self.rest()
        elif self._hook is None:
            self._thread = threading.get_ident()
            self._hook = register_module_forward_pre_hook(self._before_call)

    def rest(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def begin_validation(self) -> None:
        """Call it before the first batch of validation data."""
        self.watch(self._in_batch)
        self.is_validating = True
        if self._hook is None and self._models:
            self._note_evaluation(self._models)

    def note_metrics(self, metrics: Mapping[str, Any], required: Sequence[str]) -> None:
        """Keeps the weights that gave the first `required` metric. Without one, any counts."""
        named = by_tune_name(metrics)
        keys = [key for key in required[:1] or named if key in named]
        if not keys or not self._models:
            return
        key = next((key for key in keys if not key.startswith("train")), None)
        evaluation = None if key is None else self._source_of(key, named[key])
        self.forget()
        if evaluation is not None:
            self._weights = evaluation.weights
        elif key is not None:
            self._weights = self._copied(self._models)

    def forget(self) -> None:
        self._weights = None
        self._evaluations = []
        self._count = 0

    def load(self, inference: Weights) -> None:
        """Call it once the models are restored, with the checkpoint's field "inference"."""
        self.forget()
        self._weights = self._copied(self._models)
        for model, own, saved in zip(self._models, self._weights, inference, strict=False):
            state = state_of(model)
            for name in own.keys() & saved.keys() if len(inference) == len(self._models) else ():
                is_sharded = dtensors.is_sharded(state[name])
                own[name] = (
                    dtensors.sharded_like(saved[name], own[name])
                    if is_sharded
                    else saved[name].clone()
                )

    def instead_of(self, models: Sequence[nn.Module], states: Weights) -> Weights | None:
        """The models' `states` as they were scored, or None if they still are that.

        Collective under FSDP.
        """
        if self._weights is None:
            return None
        kept = dict(zip(self._models, self._weights, strict=True))
        pairs = [(state, kept.get(model, {})) for model, state in zip(models, states, strict=True)]
        differs = any(
            not torch.equal(dtensors.local(state[name]), dtensors.local(scored[name]))
            for state, scored in pairs
            for name in state.keys() & scored.keys()
        )
        if self._strategy.is_sharded:
            differs = any(self._strategy.comm.gather(differs))
        if not differs:
            return None
        return [{name: scored.get(name, state[name]) for name in state} for state, scored in pairs]

    def _is_hook_unsafe(self) -> bool:
        """Compiled code would trace the hook, and FSDP's weights are not at rest during a call."""
        return self._strategy.is_sharded or has_compiled_code()

    def _before_call(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        is_training = torch.is_grad_enabled() or (self._in_batch and module.training)
        is_evaluated = self.is_validating or not is_training
        if module in self._parts:
            if not self._was_called:
                # A copy that runs beside the model is its teacher.
                self._evaluations = [each for each in self._evaluations if not each.is_of_copy]
                self._was_called = True
            if is_evaluated and (self._entry in (None, module) or module in self._models):
                self._entry = module
                self._note_evaluation(self._models)
        elif is_evaluated and self._takes_copies and not self._was_called:
            index = twin_of(module, self._models)
            if index is not None:
                self._note_evaluation([*self._models[:index], module, *self._models[index + 1 :]])

    def _note_evaluation(self, models: list[nn.Module]) -> None:
        is_sharded = self._strategy.is_sharded
        # Ranks that hold shards must all decide alike.
        signature = object() if is_sharded else list(map(_signature, models))
        if self._evaluations and self._evaluations[-1].signature == signature:
            return
        self._count += 1
        if self._count > _MOST_EVALUATIONS:
            self._evaluations = []
            self.rest()
            return
        numbers = set() if is_sharded else _numbers_in_variables()
        is_of_copy = models != self._models
        self._evaluations.append(_Evaluation(self._copied(models), signature, numbers, is_of_copy))

    def _source_of(self, key: str, score: Any) -> _Evaluation | None:
        """The last evaluation, unless the score had appeared before that."""
        # "loss" is usually the training loss, which a teacher's call has not given.
        evaluations = [each for each in self._evaluations if key != "loss" or not each.is_of_copy]
        for earlier, later in itertools.pairwise(evaluations):
            if is_number(score) and score in later.numbers - earlier.numbers:
                return earlier
        return evaluations[-1] if evaluations else None

    def _copied(self, models: Sequence[nn.Module]) -> Weights:
        """All tensors but those of a frozen backbone. Tied ones stay tied."""
        groups = (group for each in self._strategy.optimizers for group in each.param_groups)
        trained = {parameter for group in groups for parameter in group["params"]}
        weights: Weights = []
        for model, original in zip(models, self._models, strict=True):
            parameters = dict(original.named_parameters(remove_duplicate=False))
            frozen = [k for k, p in parameters.items() if not (p.requires_grad or p in trained)]
            left_out = set(map(bare_name, frozen)) if len(frozen) < len(parameters) else set()
            copies: dict[Any, torch.Tensor] = {}
            weights.append({})
            for name, tensor in state_of(model).items():
                if name not in left_out and _is_dense(tensor):
                    place = dtensors.local(tensor).data_ptr(), tensor.shape
                    if place not in copies:
                        is_sharded = dtensors.is_sharded(tensor)
                        copies[place] = (
                            tensor.clone() if is_sharded else tensor.to("cpu", copy=True)
                        )
                    weights[-1][name] = copies[place]
        return weights


def _is_dense(value: Any) -> bool:
    is_stock = type(value) is torch.Tensor and value.layout == torch.strided
    return is_stock or dtensors.is_sharded(value)


def _signature(model: nn.Module) -> str:
    """A few of its values, which tell one evaluation's weights from another's."""
    sums = []
    for tensors in (list(model.parameters()), list(model.buffers())):
        for tensor in (*tensors[:: len(tensors) // 4 + 1], *tensors[-2:]):
            if _is_dense(values := tensor.detach()) and not values.is_quantized:
                sums.append(values.flatten()[:: values.numel() // 256 + 1].double().sum().item())
    return repr(sums)


def _numbers_in_variables() -> set[float]:
    values = [v for frame in frames.running_frames().values() for v in frames.read(frame).values()]
    for value in list(values):
        if isinstance(value, dict | list | tuple) and len(value) <= 100:
            values += dict.values(value) if isinstance(value, dict) else value
    scalars = [v.item() for v in values if type(v) is torch.Tensor and _is_scalar(v)]
    return {value for value in (*values, *scalars) if isinstance(value, float)}


def _is_scalar(tensor: torch.Tensor) -> bool:
    return not tensor.ndim and not tensor.is_meta
