"""Sending the user's objects to loader subprocesses and back.

A replica has the classes of the user's script by value, so multiprocessing's pickler, which only
names a class, fails on them. Batches always travel so, and the dataset does on macOS and Windows.
"""

import collections
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from tune_sgd.utils.serialization import ModulesByName


class _Pickler(ModulesByName, cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # With multiprocessing's own reducers, tensors still travel through shared memory.
        reducers: Any = ForkingPickler(file).dispatch_table
        self.dispatch_table = collections.ChainMap(cloudpickle.Pickler.dispatch_table, reducers)
        super().__init__(file)


def _by_value(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class PicklesByValue:
    def __getstate__(self) -> bytes:
        return _by_value(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class Pickled:
    """Arrives as the value itself. It is pickled at once, since a queue would swallow an error."""

    def __init__(self, value: Any) -> None:
        self._payload = _by_value(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._payload,)
