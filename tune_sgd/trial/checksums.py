"""A checksum of the user's code and values that is the same in every process until they change."""

import contextlib
import functools
import itertools
import os
import sys
import types
import zlib
from collections.abc import Collection
from typing import Any

from tune_sgd.utils.configs import as_mapping

_DEEPEST, _MOST_ITEMS, _MOST_VALUES = 24, 100, 10_000


def checksum(value: Any) -> str:
    """It follows the user's own functions and classes. Of data it sees only the type."""
    return _digest(_content(value, set(), _DEEPEST))


def _digest(content: Any) -> str:
    return f"{zlib.crc32(repr(content).encode()):08x}"


def captured(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            continue
    return values


def _content(
    value: Any, seen: set[int], depth: int, used: Collection[Any] = (), room: int = _MOST_VALUES
) -> Any:
    """`used` has the names and constants of the function that reads `value`.

    A container shares its `room` among its items, which bounds the time on large or cyclic data.
    """
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_code = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    name = (value if is_code else type(value)).__qualname__
    if not (depth and room) or isinstance(value, types.BuiltinFunctionType):
        return name
    if is_code and (id(value) in seen or _is_library(value.__module__)):
        return name
    inner = functools.partial(_content, seen=seen, depth=depth - 1)
    if is_code:
        seen.add(id(value))
    if isinstance(value, types.FunctionType):
        names = _names(value.__code__)
        read = [value.__globals__[n] for n in names if n in value.__globals__] + captured(value)
        return inner([value.__code__, value.__defaults__]), [inner(v, used=names) for v in read]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, [inner(each) for each in value.co_consts]
    if isinstance(value, type):
        members = [v for k, v in vars(value).items() if k[0] != "_" or callable(v)]
        return name, inner([*value.__bases__, *members])
    if isinstance(value, types.ModuleType):
        own = {} if _is_library(value.__name__) else vars(value)
        # A package may lead back to itself, as in `package.module.package`.
        left = {key: [each for each in used if each != key] for key in used if key in own}
        return [(key, inner(own[key], used=names)) for key, names in left.items()]
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return inner(value.__func__)
    if isinstance(value, property | functools.cached_property):
        return inner(value.fget if isinstance(value, property) else value.func)
    if isinstance(value, functools._lru_cache_wrapper):
        return inner(value.__wrapped__)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, set | frozenset):
        return len(value) if len(value) > room else sorted(_digest(inner(v, room=1)) for v in value)
    if isinstance(value, list | tuple):
        items = value[: min(room, _MOST_ITEMS)]
        return [inner(item, room=room // (len(items) + 1)) for item in items]
    # Reading may fail, as for a config's missing value, where the user's code never would.
    with contextlib.suppress(Exception):
        if (fields := None if hasattr(type(value), "shape") else as_mapping(value)) is not None:
            # Of a script's arguments, only those that the function reads: `num_samples` may change.
            keys = [k for k in used if k in fields]
            keys = keys or [*itertools.islice(fields, min(room, _MOST_ITEMS))]
            share = room // (len(keys) + 1)
            return sorted(_digest((inner(k), inner(fields[k], room=share))) for k in keys)
    # Only a torch module's options, since other objects may hold a time or a counter.
    options = vars(value).items() if hasattr(type(value), "extra_repr") else ()
    plain = {k: v for k, v in options if isinstance(v, int | float | str) and k != "training"}
    return inner(type(value)), plain


def _names(code: types.CodeType) -> list[str]:
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return list(dict.fromkeys([*names, *(name for each in inner for name in _names(each))]))


def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(top), "__file__", None) or ""
    return top in (*sys.stdlib_module_names, "tune_sgd") or "-packages" in path
