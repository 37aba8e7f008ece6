"""What `trial.cached` keeps in a warm replica, from one trial to the next."""

import hashlib
import io
import os
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch

from tune_sgd.data.creation import arrays_in, copy_except, datasets_in, unshare
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.utils.seeding import isolated_rng
from tune_sgd.utils.serialization import ModulesByName


class _Entry:
    def __init__(self, function: object, value: Any) -> None:
        self.function = function
        self.is_used = True
        self.parts = _parts(value)
        self._value = value
        self._versions = self._current_versions()

    @property
    def is_intact(self) -> bool:
        """False once a trial has written to a dataset's tensor."""
        return self._versions == self._current_versions()

    def copy(self) -> Any:
        """A trial's own objects, down to the datasets. What those hold is shared."""
        datasets = list(datasets_in(self.parts))
        shared = {id(held): held for each in datasets for held in vars(each).values()}
        for each in datasets:
            shared.pop(id(each), None)
            shared.pop(id(getattr(each, "datasets", None)), None)
        return copy_except(self._value, shared)

    def _current_versions(self) -> list[int]:
        tensors = filter(torch.is_tensor, arrays_in(self.parts))
        return [tensor._version for tensor in tensors if not tensor.is_inference()]


class Cache:
    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}

    def get(
        self, function: Callable[..., Any], args: Any, kwargs: Any, seed: int, comm: Communicator
    ) -> Any:
        """Collective."""
        code = _digest(function)
        key = code, _digest((args, kwargs)), seed
        if key in self._entries and not self._entries[key].is_intact:
            del self._entries[key]
        if key not in self._entries:
            # Freed first, so that two trials' data never share the memory.
            self._keep(lambda entry: entry.is_used or entry.function != code)
        # A machine's first rank goes first, so that the others find what it has downloaded.
        for turn in (True, False):
            if key not in self._entries and turn == (os.getenv("LOCAL_RANK", "0") == "0"):
                with isolated_rng(seed):
                    self._entries[key] = _Entry(code, function(*args, **kwargs))
            comm.gather(None)
        self._entries[key].is_used = True
        return self._entries[key].copy()

    def unshare(self, model: torch.nn.Module) -> None:
        unshare(model, [part for entry in self._entries.values() for part in entry.parts])

    def drop_unused(self) -> None:
        """Drops what has not been asked for since the last call."""
        self._keep(lambda entry: entry.is_used)
        for entry in self._entries.values():
            entry.is_used = False

    def _keep(self, is_kept: Callable[[_Entry], bool]) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if is_kept(entry)}


def _parts(value: Any) -> list[Any]:
    """What a function returned, whether alone or in tuples and dicts."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [part for item in items for part in _parts(item)]
    return [] if isinstance(value, torch.nn.Module) else [value]


class _Pickler(ModulesByName, cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # A tensor's own pickle holds its address, which is another in each trial.
        if not isinstance(value, torch.Tensor):
            return None
        content = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
        return f"{value.shape} {value.dtype} {hashlib.sha256(content.numpy().data).hexdigest()}"


def _digest(value: Any) -> object:
    try:
        _Pickler(buffer := io.BytesIO()).dump(value)
    except Exception:  # What cannot be compared is made anew in each trial.
        return object()
    return hashlib.sha256(buffer.getbuffer()).digest()
