"""Sending the user's objects to loader subprocesses and back.

A replica got the classes of the user's script by value. multiprocessing's pickler stores only a
class's name, and so fails on them. Batches are always pickled; the dataset is on macOS and Windows.
"""

import collections
import io
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from tune_sgd.utils.serialization import ModulesByName


class _SubprocessPickler(ModulesByName, cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # With multiprocessing's own reducers, tensors still travel through shared memory.
        reducers: Any = ForkingPickler(file).dispatch_table
        self.dispatch_table = collections.ChainMap(cloudpickle.Pickler.dispatch_table, reducers)
        super().__init__(file)


def _by_value(value: Any) -> bytes:
    buffer = io.BytesIO()
    _SubprocessPickler(buffer).dump(value)
    return buffer.getvalue()


def prepare_subprocesses() -> None:
    """In a replica: lets any loader of the user's start subprocesses, also one that is not ours."""
    if sys.platform == "linux":
        # Python 3.14 would start a new interpreter for each, which imports torch again.
        multiprocessing.set_start_method("fork", force=True)
    ForkingPickler.reducer_override = _by_value_if_nameless  # type: ignore[method-assign]


def _by_value_if_nameless(pickler: object, value: Any) -> Any:
    """For a class or function that another process could not import."""
    if not isinstance(value, type | FunctionType):
        return NotImplemented
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    is_named = found is value or value.__module__ == "builtins"
    return NotImplemented if is_named else (pickle.loads, (_by_value(value),))


class PicklesByValue:
    """A base class whose attributes are pickled with cloudpickle, whichever pickler is in use."""

    def __getstate__(self) -> bytes:
        return _by_value(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class Pickled:
    """Unpickles as the value itself. It pickles at once, since a queue would swallow an error."""

    def __init__(self, value: Any) -> None:
        self._payload = _by_value(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._payload,)
