"""Telling datasets from other values, and copying values that hold some."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tune_sgd.data.ray_rows import is_ray_dataset


def is_torch_data(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader) or is_ray_dataset(value)


def is_data(value: Any) -> bool:
    is_table = hasattr(value, "iloc")
    if is_table or isinstance(value, torch.Tensor | np.ndarray | str | bytes | Mapping):
        return False
    return is_torch_data(value) or (hasattr(value, "__getitem__") and hasattr(value, "__len__"))


def datasets_in(parts: list[Any]) -> Iterator[Any]:
    """The loaders, samplers and datasets, with those that they wrap."""
    for part in parts:
        is_torchs = isinstance(part, Dataset | DataLoader | Sampler)
        if is_torchs or (is_data(part) and hasattr(part, "__dict__")):
            yield part
            inner = [getattr(part, name, None) for name in ("dataset", "sampler")]
            yield from datasets_in([*inner, *getattr(part, "datasets", ())])


def copy_except(value: Any, shared: dict[int, Any]) -> Any:
    """A deep copy that shares the objects in `shared`, which holds them by id."""
    if isinstance(value, np.memmap):
        return value
    try:
        return copy.deepcopy(value, shared)
    except (TypeError, RuntimeError):  # It holds an open file or a lock, and so is no weight.
        return value
