"""Training scripts, as they are, as trials."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_sgd.script.trainable import as_trainable

__all__ = ["as_trainable"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since a script's own process needs no Tune.
    if name not in __all__:
        raise AttributeError(f"module 'tune_sgd.script' has no attribute {name!r}")
    return importlib.import_module("tune_sgd.script.trainable").as_trainable
