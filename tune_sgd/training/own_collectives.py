"""Finding code that adds up the ranks' numbers itself, and so needs its validation split.

On whole data no result of `all_reduce` suits both of its uses: a total must be counted once, but a
mean is divided by the world size afterwards. Nor does a gathered count show whether it is of
the split training data or the validation's. So this has to be known before the code runs.
"""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tune_sgd.training.user_code import is_users_module
from tune_sgd.utils.inspection import captured, inner_codes

_GATHERED_COUNT = "gather torch tensor"
_COLLECTIVES = ("all_reduce", "all_gather", "gather_object", _GATHERED_COUNT)


def names_a_collective(roots: Iterable[Any]) -> bool:
    """Whether these functions do, or any function of the user's that they refer to."""
    return any(name.startswith(_COLLECTIVES) for name in names_under(roots))


def names_under(roots: Iterable[Any]) -> set[str]:
    """The names in these functions, and in each function of the user's that they refer to."""
    names: set[str] = set()
    found = {id(root): root for root in roots}
    while True:
        size = len(names), len(found)
        for thing in list(found.values()):
            if isinstance(thing, FunctionType):
                names.update(_names_in(thing.__code__))
            found |= {id(each): each for each in _referents(thing, names) if _is_followed(each)}
        if size == (len(names), len(found)):
            return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    if "gather" in code.co_names:
        named = (each.argval for each in dis.get_instructions(code))
        if _GATHERED_COUNT in " ".join(name for name in named if isinstance(name, str)):
            yield _GATHERED_COUNT  # As in `trial.gather(torch.tensor(count))`.
    for inner in inner_codes(code):
        yield from _names_in(inner)


def _referents(thing: Any, names: set[str]) -> Iterator[Any]:
    """Of a module or a class, only the attributes that some code names."""
    if isinstance(thing, FunctionType):
        for name in _names_in(thing.__code__):
            yield from (thing.__globals__.get(name), sys.modules.get(name))
        yield from captured(thing).values()
    elif isinstance(thing, ModuleType | type):
        for owner in getattr(thing, "__mro__", [thing]):
            yield from (vars(owner).get(name) for name in names)
    else:
        # A partial function, a method, or any other instance.
        yield type(thing)
        yield from (getattr(thing, name) for name in ("func", "__func__") if _has(thing, name))


def _has(thing: Any, name: str) -> bool:
    return inspect.getattr_static(thing, name, None) is not None


def _is_followed(thing: Any) -> bool:
    if isinstance(thing, FunctionType):
        # A library's decorator, such as no_grad, holds the user's function.
        return "__wrapped__" in vars(thing) or is_users_module(thing.__module__)
    if isinstance(thing, ModuleType):
        return is_users_module(thing.__name__)
    if isinstance(thing, type):
        return is_users_module(thing.__module__)
    return _has(thing, "func") or _has(thing, "__func__") or is_users_module(type(thing).__module__)
