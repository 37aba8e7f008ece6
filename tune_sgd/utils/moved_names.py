"""Where the classes are that stored pickles name by a module which no longer exists."""

import pkgutil
import sys
import types
from typing import Any

#: By former module and name, the place today.
_MOVED = {
    "tune_sgd.replica": {},
    "tune_sgd.replica.operator": {"TrainingOperator": "tune_sgd:TrainingOperator"},
    "tune_sgd.training.operator": {"TrainingOperator": "tune_sgd:TrainingOperator"},
}


class _FormerModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


def register_former_modules() -> None:
    """Lets `pickle` find the moved classes. Nothing is imported until it asks."""
    for name in _MOVED:
        sys.modules[name] = _FormerModule(name)
