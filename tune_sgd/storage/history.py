"""The format of the history that each trial keeps in its own folder. docs/formats.rst has it."""

import enum
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tune_sgd.utils.configs import AttrDict, has_attribute_access, is_library_list

PREFIX = "tune_sgd_history"
SUFFIX = ".jsonl"
#: The files are read in the order of their names. A copy that the user has renamed is none of them.
FILE_NAME = re.compile(rf"{PREFIX}(_\d+)?{re.escape(SUFFIX)}")
FORMAT_VERSION = 2
#: In the runner's part of Tune's snapshot: the sweep's metric and mode.
GOAL_KEY = "tune_sgd_goal"
#: Beside a checkpoint: the attempt and iteration that it was saved from.
ORIGIN_FILE = "origin.json"

#: The keys of a trial's config that only group settings or hyperparameters.
GROUPS = ("config", "tune_sgd", "trainer_init_config")
#: The key that marks a line which is not a result.
EVENT = "__event__"
_TUPLE = "__tuple__"
_OBJECT = "__object__"
#: The markers that format 2 added.
_ITEMS = "__items__"
_ATTRIBUTES = "__attributes__"
_SET = "__set__"
_ARRAY = "__array__"
_TEXT = "__text__"
_MOST_ARRAY_ITEMS = 10_000


class ObjectName(str):
    """Stands for a function, class or other object that the history cannot hold."""


class Text(str):
    """Stands for a path or an enum's member, which the history holds as text."""


_KINDS = {_TUPLE: tuple, _SET: set, _ITEMS: dict, _ATTRIBUTES: AttrDict, _TEXT: Text}


def start_time(start: Mapping[str, Any]) -> float:
    """When an attempt began. 0 if an older version wrote it, so that it keeps its place."""
    stamp = start.get("timestamp")
    return stamp if isinstance(stamp, float) else 0.0


def encode(value: Any) -> Any:
    """A config as JSON values. Containers keep their kind, and other objects leave their name."""
    if hasattr(value, "tolist") and getattr(value, "ndim", None) == 0:
        return encode(value.tolist())
    if isinstance(value, os.PathLike):
        return {_TEXT: str(os.fspath(value))}
    if isinstance(value, enum.Enum) and isinstance(value, str):
        return {_TEXT: value.value}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            group = {key: encode(item) for key, item in value.items()}
        else:
            group = {_ITEMS: [[encode(key), encode(item)] for key, item in value.items()]}
        return {_ATTRIBUTES: group} if has_attribute_access(value) else group
    if isinstance(value, list | tuple | set) or is_library_list(value):
        items = [encode(item) for item in value]
        if isinstance(value, tuple | set):
            return {_TUPLE if isinstance(value, tuple) else _SET: items}
        return items
    is_plain_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufU"
    if is_plain_array and value.size <= _MOST_ARRAY_ITEMS:
        return {_ARRAY: value.tolist(), "dtype": value.dtype.str}
    # Without addresses, which would make one object look different in each trial.
    name = getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return {_OBJECT: name[:100]}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    for marker, kind in _KINDS.items():
        if marker in value:
            return kind(decode(value[marker]))
    if _ARRAY in value:
        return np.array(value[_ARRAY], value["dtype"])
    # The second is how Tune's own files hold an object.
    if _OBJECT in value or value.get("_type") == "CLOUDPICKLE_FALLBACK":
        return ObjectName(value.get(_OBJECT, "object"))
    return {key: decode(item) for key, item in value.items()}


def holds(value: Any, kind: type) -> bool:
    """Whether a decoded value is of this kind, or has such a one at any depth."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return any(holds(item, kind) for item in value)
    return isinstance(value, kind)


def hyperparameters(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config with nested names joined by "/". The keys that only group settings fall away."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            groups = not prefix and key in GROUPS
            flat.update(hyperparameters(value, "" if groups else f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value.tolist() if isinstance(value, np.ndarray) else value
    return flat
