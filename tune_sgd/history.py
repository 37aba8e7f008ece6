"""The format of the history that each trial keeps in its own folder. docs/analysis.rst has it."""

import os
import re
from collections.abc import Mapping
from typing import Any

#: The files are named `tune_sgd_history*.jsonl`, and are read in the order of their names.
PREFIX = "tune_sgd_history"
SUFFIX = ".jsonl"
FORMAT_VERSION = 1
#: Beside a checkpoint: the attempt and iteration that it was saved from.
ORIGIN_FILE = "origin.json"

#: The key that marks a line which is not a result.
EVENT = "__event__"
_TUPLE = "__tuple__"
_OBJECT = "__object__"


class ObjectName(str):
    """Stands for a function, class or other object that the history cannot hold."""


def encode(value: Any) -> Any:
    """A config as JSON values. Tuples stay tuples, and other objects leave their name."""
    if hasattr(value, "tolist") and getattr(value, "ndim", None) == 0:
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [encode(item) for item in value]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    # Without addresses, which would make one object look different in each trial.
    name = getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return {_OBJECT: name[:100]}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TUPLE in value:
        return tuple(decode(value[_TUPLE]))
    # The second is how Tune's own files hold an object.
    if _OBJECT in value or value.get("_type") == "CLOUDPICKLE_FALLBACK":
        return ObjectName(value.get(_OBJECT, "object"))
    return {key: decode(item) for key, item in value.items()}


def hyperparameters(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config with nested names joined by "/". The keys that only group settings fall away."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            groups = not prefix and key in ("config", "tune_sgd", "trainer_init_config")
            flat.update(hyperparameters(value, "" if groups else f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
