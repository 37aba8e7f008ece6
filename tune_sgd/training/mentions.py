"""The words in the user's code, which tell of a key that it reads late or on another branch."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tune_sgd.training.user_code import is_users_module
from tune_sgd.utils.inspection import captured, codes_in

#: A longer list or dict is data, and holds neither keys nor functions.
_MOST_ITEMS = 200


def mentions_in(roots: Iterable[Any], holders: Iterable[Any] = ()) -> set[str]:
    """The strings in all of the user's code that these objects lead to.

    Attributes and parameters are there too, with a dot before them. `holders` are searched for
    code, but their own strings do not count.
    """
    words: set[str] = set()
    seen: dict[int, Any] = {}
    todo = [(root, True) for root in roots] + [(holder, False) for holder in holders]
    while todo:
        thing, has_words = todo.pop()
        if isinstance(thing, str):
            words.update([thing] if has_words else [])
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            todo += ((each, has_words or callable(thing)) for each in _parts(thing))
    return words


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, FunctionType):
        return _function_parts(thing)
    if isinstance(thing, Mapping | list | tuple | set | frozenset):
        if len(thing) > _MOST_ITEMS:
            return ()
        return [*thing, *thing.values()] if isinstance(thing, Mapping) else thing
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, [*thing.keywords.values()]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, staticmethod | classmethod) or inspect.ismethod(thing):
        return [thing.__func__]
    if isinstance(thing, type):
        owners = (each for each in thing.__mro__ if is_users_module(each.__module__))
        return [each for owner in owners for each in vars(owner).values()]
    is_users = not isinstance(thing, ModuleType) and is_users_module(type(thing).__module__)
    return [type(thing), *getattr(thing, "__dict__", {}).values()] if is_users else ()


def _function_parts(function: FunctionType) -> Iterator[Any]:
    # A library's decorator, such as no_grad, holds the user's function.
    yield vars(function).get("__wrapped__")
    if not is_users_module(function.__globals__.get("__name__", function.__module__)):
        return
    yield function.__defaults__
    codes = list(codes_in(function.__code__))
    names = {name for code in codes for name in code.co_names}
    values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    values += captured(function).values()
    for value in values:  # It grows, since a module may hold further modules.
        if isinstance(value, ModuleType) and is_users_module(value.__name__):
            found = (vars(value).get(name) for name in names)
            values += (each for each in found if not any(each is known for known in values))
    yield from values
    for code in codes:
        yield from _constants(code)
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        yield from (f".{name}" for name in (*code.co_names, *parameters))


def _constants(code: CodeType) -> Iterator[Any]:
    """Without the keywords of calls: `Adam(lr=0.1)` does not read the key "lr"."""
    for load, after in itertools.pairwise(dis.get_instructions(code)):
        if load.opname == "LOAD_CONST" and after.opname != "CALL_KW":
            yield load.argval
        if after.opname == "RETURN_CONST":
            yield after.argval
