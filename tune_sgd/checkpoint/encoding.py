"""Converting values to and from the types that `torch.load(weights_only=True)` accepts."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tune_sgd.errors import CheckpointError

_ARRAY_KEY = "tune_sgd_ndarray"
_SCALARS = (type(None), bool, int, float, str, bytes)


def encode(value: Any, where: str, tensors: bool = True) -> Any:
    """`value` in types that `torch.load(weights_only=True)` accepts, with tensors on the CPU."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic):
        return encode(value.item(), where)
    if tensors and isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if tensors and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY_KEY: torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        items = {
            encode(key, where): encode(item, f"{where}[{key!r}]", tensors)
            for key, item in value.items()
        }
        return collections.Counter(items) if type(value) is collections.Counter else items
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(encode(item, f"an item of {where}", tensors) for item in value)
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use tensors, "
        "arrays, numbers and strings, in lists and dicts."
    )


def decode(value: Any) -> Any:
    """Undoes `encode`. Tensors are copied, so that nothing keeps the file mapped."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        if _ARRAY_KEY in value:
            return value[_ARRAY_KEY].numpy().copy()
        return type(value)({key: decode(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(decode(item) for item in value)
    return value


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The hyperparameters that a checkpoint keeps, and the names of those that it cannot."""
    kept, omitted = {}, []
    for key, value in config.items():
        try:
            kept.update(encode({key: value}, "config", tensors=False))
        except CheckpointError:
            omitted.append(str(key))
    return kept, omitted
