"""Reading and writing the variables of the user's functions that are running the loop."""

import collections
import ctypes
import gc
import inspect
import sys
from collections.abc import Mapping
from types import FrameType, GeneratorType
from typing import Any

from tune_sgd.training.user_code import user_frames


def running_frames() -> dict[str, FrameType]:
    """The calling functions, outermost first, under names that are the same in every run."""
    frames = {}
    calls: collections.Counter[str] = collections.Counter()
    for frame, _ in reversed(list(user_frames())):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            name = frame.f_code.co_name
            frames[f"{name} {calls[name]}"] = frame
            calls[name] += 1
    return frames


def read(frame: FrameType) -> dict[str, Any]:
    view = frame.f_locals
    values = dict(view)
    _release(frame, view)
    return values


def write(frame: FrameType, values: Mapping[str, Any]) -> None:
    code = frame.f_code
    view = frame.f_locals
    for name in values.keys() & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        view[name] = values[name]
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _release(frame, view)


def advance_enumerate(count: int) -> None:
    """Adds `count` to the `enumerate`, if any, through which the user's loop now asks for an item.

    A resumed loop skips the items that it has had. `enumerate` would count from 0 again.
    """
    frames = running_frames().values()
    if not count or not any("enumerate" in frame.f_code.co_names for frame in frames):
        return
    asking: set[FrameType | None] = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame not in frames:
        asking.add(frame)
        frame = frame.f_back
    for each in [each for each in gc.get_objects() if type(each) is enumerate]:
        reduced: Any = each.__reduce__()
        source, index = reduced[1]
        if isinstance(source, GeneratorType) and source.gi_frame in asking:
            # No public way sets the count. It is the object's first field, which is checked here.
            field = ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)
            if field.value == index:
                field.value += count


def _release(frame: FrameType, view: Any) -> None:
    """Before Python 3.13 the view is a copy, which would keep old batches and iterators alive."""
    if sys.version_info < (3, 13) and not {"locals", "vars"} & set(frame.f_code.co_names):
        view.clear()
