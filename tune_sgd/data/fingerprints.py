"""A cheap fingerprint of which samples a dataset has.

It is taken from the indices, tensors, tables and lists that the dataset holds. No sample is loaded:
that would run the augmentation, and open files before the loader's subprocesses are forked.
"""

import itertools
import math
import re
import zlib
from collections import UserDict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from tune_sgd.data.batches import leaves
from tune_sgd.data.datasets import is_data, is_torch_data
from tune_sgd.data.source import Source

#: By the name of an attribute, the fields of a `_Column`.
Fingerprint = dict[str, tuple[Any, ...]]

SEED_THE_SPLIT = (
    "A split or shuffle with no seed trains on validation samples. Seed it, as in "
    "np.random.default_rng(0), and sort what comes from a set or os.listdir."
)
#: A long column is read in this many blocks, each of at most so many numbers.
_BLOCKS = 64
_BLOCK_NUMBERS = 4096
_MOST_FIELDS = 100
_DEEPEST = 8
#: Attributes that fill up or are drawn as the samples are loaded.
_NOT_SAMPLES = re.compile("cache|buffer|seed", re.IGNORECASE)


class _Column(NamedTuple):
    length: int
    #: Whether it has one integer for each sample, as indices and labels do.
    is_integer: bool = False
    #: Of all but the floats, which machines may round differently.
    checksum: int = 0
    #: A weighted sum of the floats, and their norm.
    total: float = 0.0
    norm: float = 0.0


def fingerprint_of(source: Source) -> Fingerprint:
    """Empty for a stream, which may shuffle in place what it holds."""
    if source.is_iterable or not hasattr(source.dataset, "__len__"):
        return {}
    columns = dict(_columns(source.dataset, "dataset", len(source.dataset), set()))
    for sampler in (source.sampler, getattr(source.batch_sampler, "sampler", None)):
        if isinstance(sampler, SubsetRandomSampler):
            columns["sampler.indices"] = _column(sampler.indices)
    return {name: tuple(column) for name, column in columns.items()}


def difference(ours: Fingerprint, theirs: Fingerprint, only_split: bool = False) -> str | None:
    """The first attribute that differs. `only_split` compares only indices and labels."""
    for name in (name for name in ours if name in theirs):
        own = _Column(*ours[name])
        other = _Column(*theirs[name])
        if only_split and not (own.is_integer and other.is_integer and own.length == other.length):
            continue
        is_close = abs(own.total - other.total) <= 1e-5 * own.norm
        if (own.length, own.checksum) != (other.length, other.checksum) or not is_close:
            return name
    return None


def _columns(value: Any, name: str, samples: int, seen: set[int]) -> Iterator[tuple[str, _Column]]:
    """A column is anything with at least an item for each of the dataset's `samples`."""
    if id(value) in seen or name.count(".") > _DEEPEST:
        return
    parts: dict[Any, Any] = {}
    if _is_table(value) and len(value) >= samples:
        yield name, _column(value)
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_FIELDS:
        parts = dict(dict.items(value) if isinstance(value, dict) else enumerate(value))
    elif isinstance(value, UserDict):
        parts = {"data": value.data}  # A tokenizer's output.
    elif is_data(value) and not isinstance(value, list | tuple) and hasattr(value, "__dict__"):
        if name == "dataset":
            yield f"len({name})", _Column(samples)
        samples = _length(value, samples)
        parts = vars(value)
    for key, part in parts.items():
        if not _NOT_SAMPLES.search(str(key)):
            yield from _columns(part, f"{name}.{key}", samples, seen | {id(value)})


def _length(dataset: Any, otherwise: int) -> int:
    try:
        return len(dataset)
    except Exception:  # Not all that has `__len__` has a length.
        return otherwise


def _is_table(value: Any) -> bool:
    if _is_array(value) or isinstance(value, np.ndarray):
        return bool(value.ndim)
    if isinstance(value, list | tuple | range):
        # A list with empty places is a cache.
        some = value[:: len(value) // _BLOCKS + 1]
        return len(some) > 0 and not any(item is None or is_torch_data(item) for item in some)
    return hasattr(type(value), "iloc") or _is_hugging_faces(value)


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_special = value.is_nested or value.is_meta or value.is_quantized
        return value.layout == torch.strided and not is_special
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufcUS"


def _is_hugging_faces(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("with_format", "select", "__len__"))


def _column(values: Any) -> _Column:
    checksum = 0
    floats = [np.zeros(0)]
    is_integer = True
    for array in _arrays(values):
        is_integer &= array.dtype.kind in "iu" and array.ndim == 1
        if array.dtype.kind in "fc":
            floats.append(np.nan_to_num(array.real.astype(float).ravel(), posinf=0, neginf=0))
        else:
            checksum = zlib.crc32(array.tobytes(), checksum)
    joined = np.concatenate(floats)
    total = float((joined * np.cos(np.arange(len(joined)))).sum())
    return _Column(len(values), is_integer, checksum, total, math.sqrt(np.square(joined).sum()))


def _arrays(values: Any) -> Iterator[np.ndarray]:
    """The column's values, or an even sample of them."""
    if _is_array(values):
        width = max(1, math.prod(values.shape[1:]))
        for start, stop in _blocks(len(values), max(1, _BLOCK_NUMBERS // width)):
            yield _array(values[start:stop])
    elif isinstance(values, list | tuple | range) and isinstance(values[0], int | np.integer):
        for start, stop in _blocks(len(values), _BLOCK_NUMBERS):
            yield from _arrays_of_items(values[start:stop])
    else:
        rows = [row for block in _blocks(len(values), 4) for row in range(*block)]
        if _is_hugging_faces(values):
            # As stored, so that nothing is decoded or transformed.
            yield from _arrays_of_items(values.with_format("arrow")[rows].to_pylist())
        elif hasattr(values, "iloc"):
            yield from _arrays_of_items(values.iloc[rows].to_numpy().tolist())
        else:
            yield from _arrays_of_items([values[row] for row in rows])


def _arrays_of_items(items: Any) -> Iterator[np.ndarray]:
    if all(isinstance(item, int | np.integer) for item in items):
        yield np.array([int(item) % 2**63 for item in items], np.int64)
        return
    for item in items:
        for leaf in itertools.islice(leaves(item), 32):
            if _is_array(leaf):
                yield _array(leaf, 256)[None, None]
            elif isinstance(leaf, float | np.floating):
                yield np.array(leaf)
            elif isinstance(leaf, str | bytes | int | np.integer | PurePath):
                yield np.array(zlib.crc32(_without_folder(leaf)))


def _array(values: torch.Tensor | np.ndarray, most: int = _BLOCK_NUMBERS) -> np.ndarray:
    if math.prod(values.shape) > most:
        flat = values.reshape(-1)
        values = flat[:: len(flat) // most + 1][None]
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if values.dtype.kind in "US":
        return np.array([[zlib.crc32(_without_folder(each)) for each in values.ravel().tolist()]])
    return np.asarray(values)


def _without_folder(value: Any) -> bytes:
    """A file's folder may differ between machines."""
    if isinstance(value, bytes):
        return value[:_BLOCK_NUMBERS]
    text = str(value)[:_BLOCK_NUMBERS]
    is_path = isinstance(value, PurePath) or text.startswith("/")
    return (text.rpartition("/")[2] if is_path else text).encode(errors="replace")


def _blocks(length: int, size: int) -> list[tuple[int, int]]:
    stride = max(size, length // _BLOCKS)
    return [(start, min(length, start + size)) for start in range(0, length, stride)]
