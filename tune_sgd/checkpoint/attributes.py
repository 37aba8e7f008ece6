"""Saving the state that a user's object keeps outside any `state_dict`.

A wrapper's inner optimizer, a scheduler inside a scheduler and a loss's running mean are found by
walking the object's attributes. Only those that changed since it was built are saved, so the ones
that hold hyperparameters still follow the config of the run that loads them.
"""

import inspect
import logging
import random
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError
from tune_sgd.utils.configs import Path

#: The name of each parameter of the run. An attribute that holds one is saved as that name.
Names = Mapping[torch.Tensor, str]

_PARAMETER = "tune_sgd_parameter"
_DEEPEST = 16
_NOT_STATE = (Dataset, DataLoader, logging.Logger)
GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class LearnedAttributes:
    """Finds the attributes under `root` that have changed since it was built, and loads them.

    It leaves out the `others`, and the attributes of `root` in `skip`, which are saved elsewhere.
    """

    def __init__(
        self, root: Any, others: Iterable[Any], names: Names, skip: Collection[str] = ()
    ) -> None:
        self._root = root
        self._others = [each for each in others if each is not root]
        self._skip = skip
        self._built = {path: digest(value) for path, value in self._leaves(names)}

    def changed(self, names: Names) -> dict[Path, Any]:
        return {p: value for p, value in self._leaves(names) if digest(value) != self._built.get(p)}

    def current(self, paths: Collection[Path], names: Names) -> dict[Path, Any]:
        return {path: value for path, value in self._leaves(names) if path in paths}

    def load(self, saved: Mapping[Path, Any], names: Names) -> None:
        parameters = {name: parameter for parameter, name in names.items()}
        for (*route, key), value in saved.items():
            try:
                holder = _fields(self._root)
                for step in route:
                    holder = _fields(holder[step])
                old = holder.get(key) if isinstance(holder, dict) else holder[key]
                holder[key] = merged(old, _with_parameters(decode(value, old), parameters))
            except (LookupError, TypeError) as error:
                place = ".".join(map(str, [type(self._root).__name__, *route, key]))
                raise CheckpointError(
                    f"it holds {place}, which this run lacks. Build the object that holds it in "
                    "its creator, and not during training"
                ) from error

    def _leaves(self, names: Names) -> Iterator[tuple[Path, Any]]:
        seen = {id(each) for each in self._others}
        optimizers = [each for each in (self._root, *self._others) if isinstance(each, Optimizer)]
        for optimizer in optimizers:
            # Wrappers and schedulers share these with their optimizer.
            seen |= {id(optimizer.param_groups), *map(id, optimizer.param_groups)}
            if optimizer is not self._root or "state" in self._skip:
                seen.add(id(optimizer.state))
        return _walk(self._root, (), seen, names, self._skip)


def _walk(
    holder: Any, path: Path, seen: set[int], names: Names, skip: Collection[str] = ()
) -> Iterator[tuple[Path, Any]]:
    """Yields each value that a checkpoint can hold, encoded, and looks inside the others."""
    seen.add(id(holder))
    if isinstance(holder, Optimizer):
        skip = [*skip, "param_groups", "defaults", "_opt_called"]
    fields = _fields(holder)
    for key, value in list(fields.items() if isinstance(fields, dict) else enumerate(fields)):
        if not isinstance(key, str | int) or key in skip or id(value) in seen:
            continue
        is_table = isinstance(holder, nn.Module) and key in ("_parameters", "_buffers")
        try:
            if not is_table:
                state = GENERATORS[type(value)][0](value) if type(value) in GENERATORS else value
                yield (*path, key), encode(_with_names(state, names), "", exact=True)
                continue
        except CheckpointError:
            pass
        if len(path) < _DEEPEST and _may_hold_state(value):
            yield from _walk(value, (*path, key), seen, names)


def _may_hold_state(value: Any) -> bool:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    has_fields = isinstance(value, dict | list | tuple) or hasattr(value, "__dict__")
    return has_fields and not isinstance(value, _NOT_STATE)


def _fields(holder: Any) -> Any:
    if isinstance(holder, tuple):
        return list(holder)
    return holder if isinstance(holder, dict | list) else vars(holder)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        if any(isinstance(key, torch.Tensor | tuple) for key in value) or type(value) is dict:
            return {function(key): function(item) for key, item in value.items()}
        return value
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _with_names(value: Any, names: Names) -> Any:
    if isinstance(value, torch.Tensor) and value in names:
        return _PARAMETER, names[value]
    return _mapped(lambda part: _with_names(part, names), value)


def _with_parameters(value: Any, parameters: Mapping[str, torch.Tensor]) -> Any:
    is_pair = type(value) is tuple and len(value) == 2
    if is_pair and type(value[0]) is str and value[0] == _PARAMETER:
        return parameters[value[1]]
    return _mapped(lambda part: _with_parameters(part, parameters), value)


def merged(old: Any, new: Any) -> Any:
    """`new`, written into `old` where that is possible, since other objects may share `old`."""
    are_tensors = torch.is_tensor(old) and torch.is_tensor(new)
    if type(old) in GENERATORS:
        GENERATORS[type(old)][1](old, new)
    elif isinstance(old, dict) and isinstance(new, dict):
        items = {key: merged(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(items)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [*map(merged, old, new), *new[len(old) :]]
    elif are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.detach().copy_(new.detach())
    else:
        return new
    return old


def checksum(value: Any) -> int:
    return zlib.crc32(repr(digest(value)).encode())


def digest(value: Any) -> Any:
    """A small plain summary of an encoded value, for telling whether the value has changed."""
    if isinstance(value, torch.Tensor):
        values = value.to_dense().flatten().contiguous()
        return value.shape, zlib.crc32(values.view(torch.uint8).numpy().data) if len(values) else 0
    if isinstance(value, dict):
        return [(repr(key), digest(item)) for key, item in value.items()]
    return [digest(item) for item in value] if isinstance(value, list | tuple) else repr(value)
