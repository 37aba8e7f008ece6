"""Configs as users write them: nested dicts, or the objects of a config library."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

Path = tuple[Any, ...]


class AttrDict(dict[Any, Any]):
    """Stands for a config library's group, which creators may read as `group.width`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def has_attribute_access(group: Mapping[Any, Any]) -> bool:
    attributes = getattr(group, "__dict__", ())
    return hasattr(type(group), "__getattr__") or any(name in group for name in attributes)


def is_library_list(value: Any) -> bool:
    """Whether `value` is a config library's list, such as OmegaConf's `ListConfig`."""
    return (
        isinstance(value, Sequence)
        and type(value).__module__ not in ("builtins", "collections")
        and not isinstance(value, str | bytes | list | tuple)
    )


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, a namespace, a dataclass, or a `ConfigDict` of ml_collections."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.items()) if hasattr(type(value), "items") else None


def leaves(config: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of a nested config, with the keys that lead to it. An empty group is a leaf."""
    # Uses dict.items, since a GuardedConfig refuses config.items().
    for key, value in dict.items(config) if isinstance(config, dict) else config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def overlaid(base: Any, over: Any) -> Any:
    """`over`, with the keys of `base` that it lacks at any depth, if both are groups."""
    fields = as_mapping(base) if isinstance(over, Mapping) else None
    if fields is None:
        return over
    merged = {**fields, **{key: overlaid(fields.get(key), item) for key, item in over.items()}}
    return merged if type(base) is dict and type(over) is dict else AttrDict(merged)


def given_config(creator: Callable[..., Any]) -> Callable[..., Any]:
    """The creator, or for a class that takes no argument, a function of a config that calls it."""
    with contextlib.suppress(ValueError):  # A built-in class may have no signature.
        if isinstance(creator, type) and not inspect.signature(creator).parameters:
            return functools.partial(_without_config, creator)
    return creator


def _without_config(kind: type, config: object) -> Any:
    return kind()


def copy_groups(value: Any) -> Any:
    """A copy of nested dicts and lists that shares their other values."""
    if type(value) is dict:
        return {key: copy_groups(item) for key, item in value.items()}
    return [copy_groups(item) for item in value] if type(value) is list else value
