"""LightningModules as distributed trials."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_sgd.lightning.trainable import as_trainable

if not any(map(importlib.util.find_spec, ["lightning", "pytorch_lightning"])):
    raise ImportError(
        "tune_sgd.lightning needs Lightning. In a clone of tune_sgd, install it with: "
        "pip install '.[lightning]'"
    )

__all__ = ["as_trainable"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since a replica needs no Tune.
    if name not in __all__:
        raise AttributeError(f"module 'tune_sgd.lightning' has no attribute {name!r}")
    return importlib.import_module("tune_sgd.lightning.trainable").as_trainable
