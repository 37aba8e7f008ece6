"""`WarmCache`: the data that a warm replica keeps from one trial to the next."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from tune_sgd.data.datasets import copy_except, datasets_in
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.utils import dtensors, rehearsal

_Array = torch.Tensor | np.ndarray


class Cached:
    """A value that trials share, and those of its `parts` that may be datasets or loaders."""

    def __init__(self, value: Any, parts: list[Any]) -> None:
        self.value = value
        self.parts = parts
        self.is_used = True
        #: Whether it was made from a rehearsal's few batches, so that no trial may have it.
        self.is_of_rehearsal = False
        self._versions = self._current_versions()

    @property
    def is_intact(self) -> bool:
        """False once a trial has written to a dataset's tensor, or its rehearsal is over."""
        is_stale = self.is_of_rehearsal and rehearsal.running is None
        return not is_stale and self._versions == self._current_versions()

    def copy(self) -> Any:
        """A trial's own objects, down to the datasets. What those hold is shared."""
        datasets = list(datasets_in(self.parts))
        shared = {id(held): held for each in datasets for held in vars(each).values()}
        for each in datasets:
            shared.pop(id(each), None)
            shared.pop(id(getattr(each, "datasets", None)), None)
        return copy_except(self.value, shared)

    def _current_versions(self) -> list[int]:
        tensors = (each for each in _arrays_in(self.parts) if isinstance(each, torch.Tensor))
        return [tensor._version for tensor in tensors if not tensor.is_inference()]


class WarmCache:
    """Keeps what a function made for as long as each trial asks for it with equal arguments."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, object], Cached] = {}

    def get(
        self,
        function: object,
        arguments: object,
        make: Callable[[], Cached],
        turns: Communicator | None = None,
    ) -> Cached:
        """`function` and `arguments` are the key, and `make` is called if nothing is kept for it.

        With `turns` it is collective, and each machine's first rank makes its value before the
        others do, so that they find what it has downloaded.
        """
        key = function, arguments
        if key in self._entries and not self._entries[key].is_intact:
            del self._entries[key]
        if key not in self._entries:
            # Freed first, so that two trials' data never share the memory.
            self._drop_unused(other for other in self._entries if other[0] == function)
        for is_first_turn in (True, False):
            is_first = turns is None or os.getenv("LOCAL_RANK", "0") == "0"
            if key not in self._entries and is_first_turn == is_first:
                self._entries[key] = make()
                self._entries[key].is_of_rehearsal = rehearsal.sees_cut_data()
            if turns is not None:
                turns.gather(None)
        self._entries[key].is_used = True
        return self._entries[key]

    def drop_unused(self) -> None:
        """Drops what has not been asked for since the last call."""
        self._drop_unused(self._entries)
        for entry in self._entries.values():
            entry.is_used = False

    def unshare(self, model: nn.Module) -> None:
        """Gives a model its own copy of each weight that it took from a dataset's tensors."""
        parts = [part for entry in self._entries.values() for part in entry.parts]
        spans = [_span(values) for values in _arrays_in(parts)]
        for tensor in (*model.parameters(), *model.buffers()):
            if any(start <= _span(dtensors.local(tensor))[0] < stop for start, stop in spans):
                tensor.data = tensor.data.clone()

    def _drop_unused(self, keys: Iterable[tuple[object, object]]) -> None:
        for key in list(keys):
            if not self._entries[key].is_used:
                del self._entries[key]


def _arrays_in(parts: list[Any]) -> list[_Array]:
    """The tensors and arrays that these datasets hold."""
    held = [value for part in datasets_in(parts) for value in vars(part).values()]
    held += [item for value in held if isinstance(value, tuple) for item in value]
    return [value for value in held if isinstance(value, _Array)]


def _span(values: _Array) -> tuple[int, int]:
    """The addresses of a tensor's or an array's memory."""
    if isinstance(values, np.ndarray):
        return np.lib.array_utils.byte_bounds(values)
    if values.layout != torch.strided:
        return 0, 0
    storage = values.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
