"""Checksums of the user's code and data, by which a sweep tells whether it may resume.

They follow what can change a result: a function's body, and the values that it reads. What the
code itself writes to, such as a counter or a cache, is its state and no input, and is left out.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import os
import re
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from tune_sgd.trial import function_code
from tune_sgd.trial.function_code import Use
from tune_sgd.utils.configs import as_mapping
from tune_sgd.utils.inspection import captured, cells_of, is_installed

_DEEPEST = 40
#: Of more objects in one container, or more bytes in one array, an even sample is read.
_MOST_ITEMS = 20_000
_MOST_BYTES = 2**30
_CHUNK_BYTES = 2**26
_PLAIN = {type(None), bool, int, float, str, bytes}
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
#: A class with one of these is a dataset, a loader, a matrix, a module or a transform.
_DATA_METHODS = ("__getitem__", "__call__", "shape", "multiprocessing_context", "transform")
_NOTHING = "nothing"


def checksum(value: Any) -> str:
    """The same in every process, and on every Python if the functions' source can be found.

    It is "VALUES-CODE", and ends in "-PYTHON" if it had to use bytecode. Compare by `differ`.
    """
    if type(value) in _PLAIN:
        return f"{zlib.crc32(repr(value).encode()):08x}-plain"
    walk = _Walk()
    # Any function may write to what another reads, so a first pass only finds the state.
    walk.digest(value, _DEEPEST)
    return _Walk(walk).checksum(value, _DEEPEST)


def differ(old: str, new: str) -> bool:
    """Whether two checksums show a change. Parts that cannot be compared show none."""
    old_values, *old_code = old.split("-", 2)
    new_values, *new_code = new.split("-", 2)
    if not old_code:
        # Release 0.1.0 summed bytecode. Only its sums of plain values are still the same.
        return new_code in ([], ["plain"]) and old_values != new_values
    return old_values != new_values or (old_code[1:] == new_code[1:] and old_code != new_code)


class _Walk:
    """One pass over all that a value leads to. Only a pass that follows a `survey` reads arrays."""

    def __init__(self, survey: "_Walk | None" = None) -> None:
        self._reads_arrays = survey is not None
        #: What the code writes to, by the id of its holder and its key there.
        self._state: set[tuple[int, Any]] = survey._state if survey else set()
        #: All names and texts in the code.
        self._names: set[str] = survey._names if survey else set()
        #: By id, each value's digest. The value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._bodies: list[str] = []
        self._used_bytecode = False

    def checksum(self, value: Any, depth: int) -> str:
        values = _crc(self.digest(value, depth))
        python = f"-{sys.implementation.cache_tag}" if self._used_bytecode else ""
        return f"{values}-{_crc(self._bodies)}{python}"

    def digest(self, value: Any, depth: int) -> str:
        if _is_plain(value):
            # A float of this size is a reading of the clock, as in `START = time.time()`.
            is_time = type(value) is float and 1.5e9 < value < 5e9 and not value.is_integer()
            return _NOTHING if is_time else ascii(value)
        if depth > 0 and id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            try:
                content = self._content(value, depth - 1)
            except Exception:
                # Reading may fail where the user's code would not, as at a config's missing value.
                content = type(value).__name__
            self._seen[id(value)] = (value, _crc(content) if content else _NOTHING)
        return self._seen[id(value)][1] if depth > 0 else "deep"

    def _content(self, value: Any, depth: int) -> Any:
        if isinstance(value, types.FunctionType) and not _is_library(value.__globals__):
            return self._function(value, depth)
        if isinstance(value, type):
            return value.__name__ if _is_library_class(value) else self._class(value, depth)
        if isinstance(value, types.ModuleType):
            if _is_library(vars(value)):
                return value.__name__
            return self._fields(value, self._named(vars(value)), depth)
        if isinstance(value, functools.partial):
            function = inspect.unwrap(value.func)
            code = getattr(function, "__code__", None)
            names = code.co_varnames[: code.co_argcount] if code else ()
            keys = [*names, *range(len(value.args))]
            arguments = dict(zip(keys, value.args, strict=False)) | value.keywords
            return self.digest(value.func, depth), self._fields(function, arguments, depth)
        if _is_array(value):
            return self._array(value, depth) if self._reads_arrays else None
        parts = _parts_of(value)
        if parts is not None:
            return self._items(parts, depth)
        if isinstance(value, list | tuple | collections.deque):
            return self._items(list(value), depth)
        if isinstance(value, set | frozenset):
            return self._items(self._sorted(value, depth), depth)
        return self._object(value, depth)

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        code = function.__code__
        syntax = function_code.syntax_of(code, code.co_filename)
        self._bodies.append(syntax or function_code.bytecode_of(code))
        self._used_bytecode |= syntax is None
        self._names |= function_code.names_in(code)
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        read = {}
        uses = sorted(function_code.uses_of(code))
        for use in uses:
            found = self._follow(use, function, defaults)
            if found is None or not (use.is_global or use.path[0] in code.co_freevars):
                continue
            value, length = found
            path = use.path[:length]
            is_passed_on = length == len(use.path) or not _defines(type(value), use.path[length])
            is_picked_from = any(each.path[:length] == path != each.path for each in uses)
            if is_passed_on and (is_picked_from or isinstance(value, argparse.Namespace)):
                value = self._options_named(value)
            read[path, is_passed_on] = self.digest(value, depth)
        inputs = sorted({(path, each) for (path, _), each in read.items() if each != _NOTHING})
        return inputs, self._fields(function, defaults, depth)

    def _follow(
        self, use: Use, function: types.FunctionType, defaults: dict[str, Any]
    ) -> tuple[Any, int] | None:
        """The value that a use leads to, and the length of its path. None for the code's state."""
        holder: Any = function
        fields: Mapping[Any, Any] = defaults
        if use.is_global:
            holder = function.__globals__
            fields = holder
        elif use.path[0] in function.__code__.co_freevars:
            holder = cells_of(function)[use.path[0]]
            fields = captured(function)
        mutates = use.path[-1] in _MUTATORS and len(use.path) > 1
        last = len(use.path) - mutates
        found = None
        for length, key in enumerate(use.path, 1):
            is_end = length == last or (length < last and key not in fields)
            is_changed = use.is_write or (mutates and _can_mutate(fields.get(key, [])))
            if is_end and is_changed:
                self._state.add((id(holder), key))
            if self._is_state(holder, key):
                return None
            if key not in fields:
                break
            found = (fields[key], length)
            holder = fields[key]
            fields = _field_of(holder, use.path[length]) if length < len(use.path) else {}
            holder = vars(holder) if isinstance(holder, types.ModuleType) else holder
        return found

    def _options_named(self, options: Any) -> Any:
        """Of a script's options, those that any code names. `num_samples`, say, may change."""
        fields = {}
        with contextlib.suppress(Exception):
            fields = {} if _is_array(options) else dict(as_mapping(options) or {})
        is_options = all(isinstance(key, str) and key.isidentifier() for key in fields)
        if not (self._reads_arrays and is_options and self._named(fields)):
            return options
        wanted = {k: v for k, v in fields.items() if k in self._names or not _is_plain(v)}
        return {key: value for key, value in wanted.items() if not self._is_state(options, key)}

    def _named(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in fields.items() if k in self._names and not k.startswith("__")}

    def _class(self, kind: type, depth: int) -> Any:
        members = {}
        for name, member in vars(kind).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
            # Python and decorators add special members, and each version adds other ones.
            is_special = name.startswith("_") and name.endswith("_")
            if not is_special or (code and code.co_qualname.endswith(f"{kind.__name__}.{name}")):
                members[name] = member
            if code and code.co_argcount and name not in _CONSTRUCTORS:
                for use in function_code.uses_of(code):
                    is_own = use.path[0] == code.co_varnames[0] and len(use.path) > 1
                    if is_own and (use.is_write or _MUTATORS.intersection(use.path[2:])):
                        self._state |= {(id(kind), use.path[1]), (id(kind), None)}
            if isinstance(member, functools.cached_property):
                self._state.add((id(kind), name))
                members[f"{name}()"] = member
        if issubclass(kind, enum.Enum):
            members |= {name: each.value for name, each in kind.__members__.items()}
        if dataclasses.is_dataclass(kind):
            members |= {f.name: [f.default, f.default_factory] for f in dataclasses.fields(kind)}
        bases = self._items(list(kind.__bases__), depth)
        return kind.__name__, bases, self._fields(kind, members, depth)

    def _object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        fields = as_mapping(value)
        if fields is not None:
            own_class = None if _is_library_class(kind) else self.digest(kind, depth)
            content = self._fields(value, fields, depth)
            return (own_class, content) if own_class else content
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names and _is_library_class(kind):
            return None  # Such as a logger, a lock or a file.
        name = self.digest(kind, depth)
        is_data = any(_defines(kind, method) for method in _DATA_METHODS)
        fields = dict(getattr(value, "__dict__", {}))
        if _is_library_class(kind) or _defines(kind, "named_children"):
            # A library's private attributes and dicts are its hooks and caches.
            public = {k: v for k, v in fields.items() if k[0] != "_" and k != "training"}
            fields = {k: v for k, v in public.items() if is_data and not isinstance(v, dict)}
        elif self._is_state(value, None) and not is_data:
            # An object that changes itself, such as a meter or a log, counts only for its arrays.
            fields = {key: each for key, each in fields.items() if _is_array(each)}
        if _defines(kind, "named_children"):
            fields.update(value.named_children())
            fields.update(value.named_parameters(recurse=False))
            fields.update(value.named_buffers(recurse=False))
        return name, self._fields(value, fields, depth)

    def _array(self, array: Any, depth: int) -> Any:
        about = [str(getattr(array, "dtype", "")), tuple(getattr(array, "shape", ()))]
        is_tensor = _defines(type(array), "is_floating_point")
        if is_tensor and "sparse" in str(array.layout):
            array = array.detach().to_sparse_coo().coalesce()
            return about, self._items([array.indices(), array.values()], depth)
        if is_tensor and array.is_meta:
            return about
        size = getattr(array, "nbytes", 0)
        if size > _MOST_BYTES:
            array = array[:: size // _CHUNK_BYTES]
        if is_tensor:
            # NumPy has no bfloat16.
            is_narrow = array.is_floating_point() and array.element_size() < 4
            array = (array.float() if is_narrow else array).numpy(force=True)
        array = array.__array__()
        if array.dtype.hasobject or not array.ndim:
            return about, self._items(array.ravel().tolist(), depth)
        total = 0
        rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
        for first in range(0, len(array), rows):
            total = zlib.crc32(array[first : first + rows].tobytes(), total)
        return about, total

    def _items(self, items: list[Any], depth: int) -> Any:
        if all(map(_is_plain, items)):
            return items and self._reads_arrays and _crc(items)
        stride = -(-len(items) // _MOST_ITEMS)
        return len(items), [self.digest(item, depth) for item in items[::stride]]

    def _fields(self, holder: Any, fields: Mapping[Any, Any], depth: int) -> Any:
        holder = vars(holder) if isinstance(holder, types.ModuleType) else holder
        keys = [key for key in self._sorted(fields, depth) if not self._is_state(holder, key)]
        if len(keys) > _MOST_ITEMS:
            return self._items(keys, depth), self._items([fields[key] for key in keys], depth)
        digests = [(self.digest(key, depth), self.digest(fields[key], depth)) for key in keys]
        return [each for each in digests if each[1] != _NOTHING]

    def _sorted(self, items: Iterable[Any], depth: int) -> list[Any]:
        """In an order that does not depend on hashes or ids."""

        def rank(item: Any) -> str:
            return ascii(item) if _is_plain(item) else _Walk(self).checksum(item, min(depth, 3))

        return sorted(items, key=rank)

    def _is_state(self, holder: Any, key: Any) -> bool:
        """Methods write to their object's attributes, which are noted under its class."""
        if (id(holder), key) in self._state:
            return True
        return type(holder) is not dict and any(
            (id(kind), key) in self._state for kind in type(holder).__mro__
        )


def _field_of(value: Any, key: str) -> dict[str, Any]:
    """The field `key` alone, if a use of it needs nothing else of `value`."""
    with contextlib.suppress(Exception):
        if isinstance(value, types.ModuleType):
            return {} if _is_library(vars(value)) else {key: vars(value)[key]}
        if isinstance(value, type):
            is_option = not (issubclass(value, enum.Enum) or hasattr(vars(value)[key], "__get__"))
            return {key: vars(value)[key]} if is_option and not _is_library_class(value) else {}
        # `vocabulary.items` is a method, even if that is one of its words.
        fields = None if _is_array(value) or _defines(type(value), key) else as_mapping(value)
        if fields is not None and key in fields:
            return {key: fields[key]}
    return {}


def _parts_of(value: Any) -> list[Any] | None:
    """What defines a wrapper of a function, or a small value of the standard library's."""
    match value:
        case types.MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case types.FunctionType() | types.BuiltinFunctionType() | functools._lru_cache_wrapper():
            return [getattr(value, "__wrapped__", value.__name__)]
        case enum.Enum():
            return [value.name, value.value]
        case os.PathLike():
            return [os.fspath(value)]
        case re.Pattern():
            return [value.pattern, value.flags]
        case str() | numbers.Number() | range() | slice() | bytearray():
            return [str(value)]
    # NumPy's and torch's dtypes, and NumPy's functions.
    is_named = (
        type(value).__name__ in ("dtype", "ufunc") or type(value).__module__ == "numpy.dtypes"
    )
    return [str(value)] if is_named else None


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(_is_plain, value)))


def _is_array(value: Any) -> bool:
    """Whether it is an array, a tensor or a column in memory. A frame counts by its columns."""
    kind = type(value)
    is_in_memory = any(_defines(kind, name) for name in ("tobytes", "numpy", "to_numpy"))
    is_frame = _defines(kind, "columns") and _defines(kind, "items")
    return _defines(kind, "__array__") and is_in_memory and not is_frame


def _can_mutate(value: Any) -> bool:
    """Whether its `add` or `update` changes it. The user's own methods are read, not guessed at."""
    is_code = isinstance(value, type | types.ModuleType)
    return _is_library_class(type(value)) and not (is_code or _is_array(value))


def _defines(kind: type, name: str) -> bool:
    """Unlike `hasattr`, does not ask the metaclass, by which every class has a `__call__`."""
    return any(name in vars(each) for each in kind.__mro__)


def _is_library_class(kind: type) -> bool:
    # A class that `exec` has made without a module claims to be a builtin.
    module = vars(kind).get("__module__")
    return not isinstance(module, str) or (
        module != "builtins" and _is_library({"__name__": module})
    )


def _is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of an installed package."""
    return is_installed((namespace.get("__name__") or "").partition(".")[0])


def _crc(content: Any) -> str:
    return f"{zlib.crc32(ascii(content).encode()):08x}"
