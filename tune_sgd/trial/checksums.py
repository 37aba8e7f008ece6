"""A checksum of the user's code and values that is the same in every process until they change."""

import functools
import itertools
import os
import sys
import types
import zlib
from collections.abc import Collection
from typing import Any

from tune_sgd.configs import as_mapping

_DEEPEST, _MOST_ITEMS = 12, 100


def checksum(value: Any) -> str:
    """It follows the user's own functions and classes. Of data it sees only the type."""
    return f"{zlib.crc32(repr(_content(value, set(), _DEEPEST)).encode()):08x}"


def captured(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            continue
    return values


def _content(value: Any, seen: set[int], depth: int, used: Collection[Any] = ()) -> Any:
    """`used` has the names and constants of the function that reads `value`."""
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    is_code = isinstance(value, types.FunctionType | type)
    if not depth or (is_code and (id(value) in seen or _is_library(value.__module__))):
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
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value[:_MOST_ITEMS]]
    if (fields := None if hasattr(value, "shape") else as_mapping(value)) is not None:
        # Of a script's arguments, only those that the function reads: `num_samples` may change.
        keys = [k for k in used if k in fields] or itertools.islice(fields, _MOST_ITEMS)
        return sorted(repr((inner(key), inner(fields[key]))) for key in keys)
    return name if isinstance(value, types.ModuleType) else inner(type(value))


def _names(code: types.CodeType) -> list[str]:
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return list(dict.fromkeys([*names, *(name for each in inner for name in _names(each))]))


def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(top), "__file__", None) or ""
    return top in (*sys.stdlib_module_names, "tune_sgd") or "-packages" in path
