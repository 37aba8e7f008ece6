"""A call on a replica, written as a lambda so that mypy checks it, and sent as names and values."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from tune_sgd.pool.replica import Replica


class Call(NamedTuple):
    """A method of a replica, and its arguments."""

    #: The attributes that lead from the replica to the method.
    path: tuple[str, ...]
    args: tuple[Any, ...]


class _Recorder:
    def __init__(self, *path: str) -> None:
        self.__path = path

    def __getattr__(self, name: str) -> "_Recorder":
        return _Recorder(*self.__path, name)

    def __call__(self, *args: Any) -> Call:
        return Call(self.__path, args)


def record(call: Callable[[Replica], object]) -> Call:
    """`lambda replica: replica.runner.save(None)` as `Call(("runner", "save"), (None,))`."""
    recorded = call(cast(Replica, _Recorder()))
    assert isinstance(recorded, Call), "the lambda must return one method's result as it is"
    return recorded
