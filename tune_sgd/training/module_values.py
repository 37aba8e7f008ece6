"""`ModuleValues`: what models and an operator keep outside a `state_dict`, such as a counter."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from tune_sgd.checkpoint.plain_values import Change, Changes, PlainValues, Scene, lost_in
from tune_sgd.checkpoint.stateful import has_state
from tune_sgd.strategies.base import Strategy
from tune_sgd.training.modes import named_modules
from tune_sgd.training.rank_values import join_ranks, own_changes, scene_of, warn_of_gaps

_STOCK = frozenset(vars(nn.Module()))
_OPERATOR = "operator"


class ModuleValues:
    """Saves the plain attributes and non-persistent buffers that changed since it was made."""

    def __init__(self, strategy: Strategy, saved: Sequence[Any], operator: Any) -> None:
        """The `saved` objects are in the checkpoint already. `operator` may be None."""
        self._strategy = strategy
        self._saved = saved
        self._operator = operator
        self._left_out: set[int] = set()
        self._values = PlainValues(self._scene())

    def leave_out(self, objects: Iterable[Any]) -> None:
        """The attributes of these objects, but for their buffers, are saved in another way."""
        self._left_out.update(map(id, objects))

    def changed(self) -> Changes:
        changes = self._values.changes(self._scene())
        # A cache's length or flag must not come back without the tensor that it describes.
        partial = {path[0] for path in lost_in(changes)}
        return {
            path: fields
            for path, fields in changes.items()
            for change in [Change(*fields)]
            if path[0] not in partial or change.kind == "lost" or isinstance(change.value, float)
        }

    def state_dict(self) -> list[Changes]:
        """Collective. Empty if nothing has changed."""
        joined = join_ranks(self.changed(), self._strategy.comm)
        return joined if any(joined) else []

    def load_state_dict(self, joined: Sequence[Changes], same_config: bool) -> None:
        if not joined:
            return
        comm = self._strategy.comm
        start = self._values.start
        scene = self._scene()
        undone = self._values.load(scene, own_changes(joined, comm), None if same_config else start)
        for root, module in named_modules(self._strategy.models).items():
            for name, value in scene.roots[root].items():
                table = module._buffers if name in module._buffers else vars(module)
                table[name] = value
        if self._operator is not None:
            vars(self._operator).update(scene.roots[_OPERATOR])
        warn_of_gaps(joined, start, undone, comm, "put it in its owner's state_dict")

    def for_inference(self, joined: Sequence[Changes]) -> list[dict[str, Any]]:
        """Each model's changed attributes, by their full names, for `load_model`."""
        models: list[dict[str, Any]] = [{} for _ in self._strategy.models]
        for (root, *names), fields in ChainMap(*joined[:2]).items():
            value = Change(*fields).value
            index, _, prefix = root.partition(":")
            if root != _OPERATOR and len(names) == 1 and Change(*fields).kind in ("set", "fill"):
                models[int(index)][prefix + names[0]] = value
        return models

    def _scene(self) -> Scene:
        roots = {
            root: _own_values(module, id(module) in self._left_out)
            for root, module in named_modules(self._strategy.models).items()
        }
        if self._operator is not None:
            roots[_OPERATOR] = self._operators_values()
        return scene_of(roots, self._strategy, self._saved)

    def _operators_values(self) -> dict[str, Any]:
        values = {k: v for k, v in vars(self._operator).items() if k != "_tune_sgd"}
        if type(self._operator).state_dict.__module__.startswith("tune_sgd."):
            return values
        # Its own `state_dict` will have its modules, which must not be saved twice.
        return {name: value for name, value in values.items() if not has_state(value)}


def _own_values(module: nn.Module, buffers_only: bool) -> dict[str, Any]:
    fields = vars(module)
    parameters = fields["_parameters"]
    values = {
        name: value
        for name, value in fields.items()
        # Pruning and the norms of weights compute such an attribute before each forward pass.
        if name not in _STOCK and f"{name}_orig" not in parameters and f"{name}_v" not in parameters
    }
    unsaved = sorted(fields.get("_non_persistent_buffers_set", ()))
    buffers = {name: module._buffers[name] for name in unsaved if name in module._buffers}
    return buffers if buffers_only else values | buffers
