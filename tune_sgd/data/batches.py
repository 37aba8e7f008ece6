"""Counting, slicing and moving batches, however they are nested."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from tune_sgd.errors import SettingsError


def to_device(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return _mapped(move, batch)


def compacted(batch: Any) -> Any:
    """A copy of the batch on the CPU. Pickling a view would send its whole storage."""
    return _mapped(lambda x: x.detach().to("cpu", copy=True) if torch.is_tensor(x) else x, batch)


def first_tensor(batch: Any) -> torch.Tensor | None:
    return next((leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)), None)


def count_samples(batch: Any) -> int:
    """The length of the batch's first tensor."""
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    raise SettingsError(
        f"Cannot count the samples of a batch of type {type(batch).__name__}: expected a tensor "
        "with the samples along its first dimension. Let the loader form the batches, by giving "
        "it a batch_size, or override loss_weight(batch)."
    )


def slice_batch(batch: Any, part: range, size: int, top: bool = True) -> Any:
    """The samples `part` of a batch of `size` samples."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if not batch.ndim:
            return batch
        if len(batch) == size:
            return batch[part.start : part.stop]
    elif batch is None or isinstance(batch, str | int | float):
        return batch
    elif not top and isinstance(batch, list | tuple) and _holds_samples(batch, size):
        return batch[part.start : part.stop]
    elif _is_container(batch):
        return _rebuilt(batch, [slice_batch(item, part, size, False) for item in _children(batch)])
    found = f"shape {tuple(batch.shape)}" if hasattr(batch, "shape") else type(batch).__name__
    raise SettingsError(
        f"Cannot cut a batch of {size} samples that holds a value of {found}: expected tensors "
        "with the samples along their first dimension. Leave out micro_batch_size and let the "
        "loader form the batches, or cut them in your own train_batch."
    )


def fingerprint(sample: Any) -> int:
    """A checksum that tells whether two ranks read the same sample."""
    checksum = 0
    for leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor) and not leaf.is_sparse:
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def _holds_samples(items: list[Any] | tuple[Any, ...], size: int) -> bool:
    """Whether a list has one item for each sample, as texts do, and not one for each field."""
    if len(items) != size:
        return False
    return not all(isinstance(item, torch.Tensor) and item.shape[:1] == (size,) for item in items)


def _is_container(value: Any) -> bool:
    if isinstance(value, torch.nn.utils.rnn.PackedSequence | type):
        return False
    return isinstance(value, list | tuple | Mapping) or dataclasses.is_dataclass(value)


def _children(container: Any) -> list[Any]:
    if isinstance(container, Mapping):
        return list(container.values())
    if isinstance(container, list | tuple):
        return list(container)
    return [getattr(container, field.name) for field in dataclasses.fields(container)]


def _rebuilt(container: Any, children: list[Any]) -> Any:
    if isinstance(container, Mapping):
        items = dict(zip(container, children, strict=True))
        if not isinstance(container, MutableMapping):
            return items
        clone = copy.copy(container)
        clone.update(items)
        return clone
    if isinstance(container, list | tuple):
        kind: Any = type(container)
        return kind(*children) if hasattr(container, "_fields") else kind(children)
    clone = copy.copy(container)
    for field, child in zip(dataclasses.fields(container), children, strict=True):
        object.__setattr__(clone, field.name, child)
    return clone


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if _is_container(value):
        return _rebuilt(value, [_mapped(function, child) for child in _children(value)])
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if _is_container(value):
        for child in _children(value):
            yield from leaves(child)
    else:
        yield value
