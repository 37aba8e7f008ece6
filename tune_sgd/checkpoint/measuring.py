"""Telling whether a value is plain, how large it is, and whether it has changed."""

import collections
import itertools
import marshal
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tune_sgd.checkpoint.attributes import GENERATORS, digest
from tune_sgd.checkpoint.encoding import encode
from tune_sgd.checkpoint.stateful import state_if_any
from tune_sgd.errors import CheckpointError

#: The most bytes of a value that is saved. Copies of weights do not count.
MOST_BYTES = 1 << 20
#: Stands for a value when it is compared. A float stands for itself.
Mark = float | str | list[str]
#: Begins the mark of a module whose weights a checkpoint can hold.
MODULE = "module"

_SCALARS = {type(None), bool, int, float, complex}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_ITEM_BYTES = 64
_DEEPEST = 8


class Measure(NamedTuple):
    mark: Mark
    #: In bytes. Infinite if no checkpoint can hold the value.
    size: float = math.inf
    #: The further bytes of tensors that have a weight's shape.
    copies: int = 0


class Weights:
    """The models' tensors as they are now. A value may be one of them, or a copy of one."""

    def __init__(self, models: Sequence[nn.Module], by_name: Mapping[str, torch.Tensor]) -> None:
        self.models = models
        self.by_name = {name: each for name, each in by_name.items() if _is_dense(each)}
        self._names = {(t.data_ptr(), t.shape): name for name, t in self.by_name.items()}
        self._storages = {t.untyped_storage().data_ptr() for t in self.by_name.values()}
        self.shapes = {each.shape for each in by_name.values()}

    def name_of(self, value: Any) -> str | None:
        is_tensor = isinstance(value, torch.Tensor) and _is_dense(value) and value.numel()
        return self._names.get((value.data_ptr(), value.shape)) if is_tensor else None

    def is_view(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.numel()) and tensor.untyped_storage().data_ptr() in self._storages


def measure(value: Any, weights: Weights) -> Measure:
    """It takes little time however large the value is."""
    if isinstance(value, nn.Module):
        return _measure_module(value, weights)
    size = 0.0
    copies = 0
    parts = []
    for part, cost in _parts(value, weights, _DEEPEST):
        is_copy = isinstance(part, torch.Tensor) and part.shape in weights.shapes
        copies += int(cost) if is_copy else 0
        size += 0 if is_copy else cost
        parts.append(_sample(part) if is_copy else part)
        if size == math.inf:
            return Measure(type(value).__name__)
        if size > MOST_BYTES:
            return Measure(f"large {_checksum([*map(_sample, parts[:64])])}", size)
    if isinstance(value, float) and math.isfinite(value):
        return Measure(float(value), size)
    return Measure(f"plain {_checksum(parts)}", size, copies)


def _measure_module(module: nn.Module, weights: Weights) -> Measure:
    parts = list(_parts(state_if_any(module), weights, _DEEPEST))
    if any(cost == math.inf for _, cost in parts):
        return Measure(type(module).__name__)
    return Measure(f"{MODULE} {_checksum([_sample(part) for part, _ in parts])}")


def _parts(value: Any, weights: Weights, depth: int) -> Iterator[tuple[Any, float]]:
    """What makes up the value, each with its bytes."""
    if type(value) in _SCALARS or isinstance(value, np.number | np.bool_ | torch.dtype):
        yield repr(value), 8
    elif type(value) in (str, bytes, np.str_):
        yield value, len(value)
    elif name := weights.name_of(value):
        yield name, _ITEM_BYTES
    elif _is_own_array(value, weights):
        yield value, value.nbytes + _ITEM_BYTES
    elif type(value) in GENERATORS and depth == _DEEPEST:
        yield repr(digest(encode(GENERATORS[type(value)][0](value), ""))), _ITEM_BYTES
    elif depth and isinstance(value, (dict, *_SEQUENCES)):
        yield len(value), 8 * len(value) + _ITEM_BYTES
        if type(value) is list and set(map(type, value)) <= _SCALARS:
            yield marshal.dumps(value, 2), 0  # A history of losses may be long.
            return
        items = itertools.chain(*dict.items(value)) if isinstance(value, dict) else value
        for item in items:
            yield from _parts(item, weights, depth - 1)
    else:
        yield None, math.inf


def _is_own_array(value: Any, weights: Weights) -> bool:
    if isinstance(value, torch.Tensor):
        return _is_dense(value) and not weights.is_view(value)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _is_dense(tensor: torch.Tensor) -> bool:
    # First, since a parameter that sharding has replaced refuses any use.
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_special


def _sample(part: Any) -> Any:
    """A few of a large part's values, from all over it."""
    if isinstance(part, torch.Tensor | np.ndarray) and part.nbytes > 16 << 10:
        most = max(2, int(4096 ** (1 / max(1, part.ndim))))
        return part[tuple(slice(None, None, max(1, n // most)) for n in part.shape)]
    return part[:4096] if isinstance(part, str | bytes) else part


def _checksum(parts: list[Any]) -> int:
    checksum = 0
    for part in parts:
        try:
            summary = digest(encode(part, "")) if not isinstance(part, bytes) else zlib.crc32(part)
        except (CheckpointError, TypeError, ValueError, RuntimeError):
            summary = type(part)
        checksum = zlib.crc32(ascii(summary).encode(), checksum)
    return checksum
