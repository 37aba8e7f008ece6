"""Sending the user's objects to loader subprocesses and back.

A replica got the classes of the user's script by value. multiprocessing's pickler stores only a
class's name, and so fails on them. Batches are always pickled; the dataset is on macOS and Windows.
"""

import collections
import io
import pickle
from multiprocessing.reduction import ForkingPickler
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
