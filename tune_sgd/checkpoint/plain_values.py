"""`PlainValues`: the numbers, text, small containers and tensors that training has changed.

They are found under roots, such as a function's variables or a module's attributes, and inside the
dicts, closures, objects of the user's own classes and objects with a `state_dict` that those hold.
"""

import argparse
import collections
import copy
import enum
import functools
import math
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from tune_sgd.checkpoint.attributes import GENERATORS, merged
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.checkpoint.measuring import MODULE, MOST_BYTES, Mark, Measure, Weights, measure
from tune_sgd.checkpoint.stateful import has_state, state_if_any, twin_of
from tune_sgd.checkpoint.weights import bare_name
from tune_sgd.utils import dtensors
from tune_sgd.utils.configs import Path
from tune_sgd.utils.inspection import captured, cells_of, is_installed

#: By name, a copy of a function's variables or of a module's attributes.
Roots = dict[str, dict[str, Any]]
Marks = dict[Path, Mark]
#: By path, the fields of a `Change`.
Changes = dict[Path, tuple[Any, ...]]

#: The most bytes of a value that first appears during training. A larger one is taken for a batch.
_MOST_NEW_BYTES = 16 << 10
_MOST_FIELDS = 1000
_DEEPEST = 6
_WEIGHT = "tune_sgd_weight"
_NOT_OPENED = (nn.Module, Dataset, DataLoader, Sampler, torch.Tensor, enum.Enum, type)


class Change(NamedTuple):
    #: "set" binds the value, and "fill" writes it into the object that is there. "keys" lists those
    #: that a dict still has, and "state" is a random generator's. "module" loads a module's
    #: weights. "lost" stands for a value that is too large, or not plain.
    kind: str
    value: Any
    #: Its mark before training changed it, if it existed then.
    before: Mark | None
    #: Whether training has changed it since then.
    has_moved: bool


class Scene(NamedTuple):
    """Where to look for values."""

    roots: Roots
    weights: Weights
    #: The ids of objects that the checkpoint holds elsewhere.
    saved: Collection[int]


class PlainValues:
    """Make it when all is as the config built it. What keeps that value is never saved."""

    def __init__(self, scene: Scene, packages: Collection[str] = ()) -> None:
        """Objects from `packages` count as the user's own even where those are installed."""
        self._packages = packages
        #: The objects that were there at the start, until something else takes their place.
        self._originals: dict[Path, Any] = {}
        found = list(self._walk(scene, is_start=True))
        self.start: Marks = {path: size.mark for path, _, size in found}
        self._originals = {path: value for path, value, _ in found}

    def marks(self, scene: Scene) -> Marks:
        return {path: size.mark for path, _, size in self._walk(scene)}

    def changes(
        self, scene: Scene, since: Marks | None = None, declared: Collection[Path] = ()
    ) -> Changes:
        """What differs from the start, or from the later marks `since`.

        `declared` names further values that are state, and so may be larger than a batch's.
        """
        since = self.start if since is None else since
        changes: Changes = {}
        for path, value, size in self._walk(scene):
            before = since.get(path)
            if size.mark == before == self.start.get(path):
                continue
            is_state = path in self.start or path in declared
            is_original = path in self._originals and self._originals[path] is value
            if str(size.mark).startswith(MODULE):
                twin = None if is_original else twin_of(value, scene.weights.models)
                if is_original or twin is not None:
                    state = _detached(state_if_any(value), scene.weights)
                    saved = encode((twin, value.training, state), "", exact=True)
                    changes[path] = tuple(Change("module", saved, before, size.mark != before))
                    continue
            if kind := self._kind_of(path, value, size, is_state, is_original):
                stored = list(value) if kind == "keys" else None
                if kind in ("set", "fill", "state"):
                    stored = encode(_detached(value, scene.weights), "", exact=True)
                changes[path] = tuple(Change(kind, stored, before, size.mark != before))
        return changes

    def load(self, scene: Scene, changes: Changes, built: Marks | None) -> list[Path]:
        """Writes the changes into the scene. Returns the values that undo a change of the config.

        `built` is None under the checkpoint's own config. Under another, it has the marks that this
        config gave. A number that starts elsewhere keeps its ratio to that start, as a rate does.
        """
        undone = []
        for path, fields in changes.items():
            change = Change(*fields)
            holder = _holder_of(scene.roots, path)
            if holder is None or change.kind == "lost":
                continue
            old = _fields(holder).get(path[-1])
            if change.kind == "keys":
                gone = set(change.before or ()) - set(change.value)  # type: ignore[arg-type]
                if isinstance(old, dict):
                    for key in gone:
                        old.pop(key, None)
                continue
            value = _attached(decode(change.value, old), scene.weights)
            if change.kind == "state":
                if type(old) in GENERATORS:
                    merged(old, value)
                continue
            if change.kind == "module":
                _put(holder, path[-1], _module_from(old, scene.weights, *value))
                continue
            start = (built or {}).get(path)
            if None not in (start, change.before) and start != change.before:
                if not change.has_moved:
                    continue
                if change.before and all(
                    isinstance(x, float) for x in (value, start, change.before)
                ):
                    value *= start / change.before  # type: ignore[operator]
                elif path in self.start and built is self.start:
                    undone.append(path)
            if change.kind == "fill":
                value = _filled(old, value)
            # What a `state_dict` gives may be a copy.
            if value is not old or value is None or has_state(holder):
                _put(holder, path[-1], value)
        return undone

    def _kind_of(
        self, path: Path, value: Any, size: Measure, is_state: bool, is_original: bool
    ) -> str | None:
        if isinstance(size.mark, list):
            return "keys"
        if type(value) in GENERATORS:
            return "state"
        # A dict of tensors with the weights' shapes is a snapshot, such as of the best model.
        new_bytes = size.size + (0 if isinstance(value, dict) else size.copies)
        if size.size <= MOST_BYTES if is_state else new_bytes <= _MOST_NEW_BYTES:
            return "fill" if is_original else "set"
        is_activation = type(value) is torch.Tensor and value.grad_fn is not None
        was_plain = path in self.start and self.start[path] != size.mark
        is_lost = was_plain or (is_state and size.size < math.inf)
        is_code = callable(value) and not isinstance(value, nn.Module)
        return "lost" if is_lost and not is_activation and not is_code else None

    def _walk(self, scene: Scene, is_start: bool = False) -> Iterator[tuple[Path, Any, Measure]]:
        # An object is opened once, and under its first name even if the loop gives it others.
        homes = {id(value): path for path, value in reversed(self._originals.items())}

        def visit(path: Path, value: Any) -> Iterator[tuple[Path, Any, Measure]]:
            if path in self._originals and self._originals[path] is not value:
                del self._originals[path]
            if id(value) in scene.saved:
                return
            is_known = is_start or path in self._originals
            # A dict is opened so that the keys which training leaves alone follow the config.
            if is_known and _is_record(value) and (is_start or isinstance(self.start[path], list)):
                size = Measure(list(map(str, dict.keys(value))))
                opens = True
            else:
                size = measure(value, scene.weights)
                opens = size.size == math.inf and self._may_open(value)
                opens = opens and homes.setdefault(id(value), path) == path
            yield path, value, size
            if opens and len(path) <= _DEEPEST:
                for key, item in _fields(value).items():
                    if type(key) in (str, int):
                        yield from visit((*path, key), item)

        for root, values in scene.roots.items():
            for name, value in values.items():
                yield from visit((root, name), value)

    def _may_open(self, value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return len(value) <= _MOST_FIELDS
        if isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return True
        if isinstance(value, _NOT_OPENED):
            return False
        module = (value if type(value) is types.FunctionType else type(value)).__module__ or ""
        is_users = module.partition(".")[0] in (*self._packages, "__main__")
        is_users = is_users or not is_installed(module) or has_state(value)
        return is_users and len(_fields(value)) <= _MOST_FIELDS


def _is_record(value: Any) -> bool:
    is_small = isinstance(value, dict) and 0 < len(value) <= _MOST_FIELDS
    return is_small and all(type(key) is str for key in dict.keys(value))


def _fields(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if has_state(holder):
        return state_if_any(holder)
    if type(holder) is not types.FunctionType:
        return dict(getattr(holder, "__dict__", {}))
    return captured(holder)


def _holder_of(roots: Roots, path: Path) -> Any:
    holder: Any = roots
    for key in path[:-1]:
        holder = _fields(holder).get(key)
    return holder


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict) or (isinstance(holder, list) and key in range(len(holder))):
        holder[key] = value
    elif type(holder) is types.FunctionType:
        cells_of(holder).get(key, types.CellType()).cell_contents = value
    elif has_state(holder):
        holder.load_state_dict(state_if_any(holder) | {key: value})
    elif hasattr(holder, "__dict__"):
        vars(holder)[key] = value


def _module_from(
    old: Any, weights: Weights, twin: int | None, is_training: bool, state: dict[str, Any]
) -> Any:
    """`old` with that state, or a new copy of the model `twin`, as of the best one so far."""
    module = old if twin is None else copy.deepcopy(weights.models[twin])
    if isinstance(module, nn.Module):
        # Its own dict is filled, since modules read the version metadata on that.
        own = module.state_dict()
        own.update(state)
        module.load_state_dict(own)
        if module.training != is_training:
            module.train(is_training)
    return module


def _filled(old: Any, new: Any) -> Any:
    """`old` with the content of `new`, since other objects may share it. Or else `new`."""
    if isinstance(old, torch.Tensor):
        return merged(old, new)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
        old[...] = new
    elif type(old) is type(new) and isinstance(old, list | collections.deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, dict | set) and isinstance(new, dict | set):
        old.clear()
        old.update(new)
    else:
        return new
    return old


def _detached(value: Any, weights: Weights) -> Any:
    """A copy that later steps do not change. A model's own tensor becomes its name."""
    if type(value) in GENERATORS:
        return GENERATORS[type(value)][0](value)
    if name := weights.name_of(value):
        return _WEIGHT, name, isinstance(value, nn.Parameter)
    if isinstance(value, torch.Tensor):
        clone = value.detach().clone() if value.is_cpu else value.detach()
        if isinstance(value, nn.Parameter):
            return nn.Parameter(clone, value.requires_grad)
        return clone.requires_grad_() if value.requires_grad and value.is_leaf else clone
    return _mapped(value, functools.partial(_detached, weights=weights))


def _attached(value: Any, weights: Weights) -> Any:
    if type(value) is tuple and len(value) == 3 and type(value[0]) is str and value[0] == _WEIGHT:
        tensor = weights.by_name[value[1]]
        return tensor if value[2] else tensor.detach()
    return _mapped(value, functools.partial(_attached, weights=weights))


def _names_a_weight(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_names_a_weight, value.values() if isinstance(value, dict) else value))
    return type(value) is str and value == _WEIGHT


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        clone: Any = value.copy() if type(value).__module__ == "collections" else {}
        for key, item in dict.items(value):
            clone[key] = function(item)
        return clone
    if isinstance(value, collections.deque):
        return collections.deque(map(function, value), value.maxlen)
    if hasattr(value, "_fields") and isinstance(value, tuple):
        return tuple.__new__(type(value), map(function, value))
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def set_attributes(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Gives a model on the CPU the attributes that training changed, such as a temperature."""
    modules = {bare_name(f"{name}."): module for name, module in model.named_modules()}
    for name, value in saved.items():
        owner, _, key = name.rpartition(".")
        module = modules.get(f"{owner}.")
        if module is not None and not _names_a_weight(value):
            table = module._buffers if key in module._buffers else vars(module)
            table[key] = dtensors.map_tensors(torch.Tensor.cpu, decode(value))


def named(paths: Collection[Path]) -> str:
    """The first few values as the user's code calls them."""
    names = dict.fromkeys(".".join(map(str, path[1:])) for path in paths)
    return ", ".join(f"`{name}`" for name in list(names)[:5])


def lost_in(changes: Mapping[Path, tuple[Any, ...]]) -> list[Path]:
    return [path for path, fields in changes.items() if Change(*fields).kind == "lost"]
