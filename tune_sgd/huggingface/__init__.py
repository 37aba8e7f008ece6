"""transformers Trainers as distributed trials."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_sgd.huggingface.trainable import as_trainable

if not all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
    raise ImportError(
        "tune_sgd.huggingface needs transformers and accelerate. In a clone of tune_sgd, "
        "install them with: pip install '.[huggingface]'"
    )

__all__ = ["as_trainable"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since a replica needs no Tune.
    if name not in __all__:
        raise AttributeError(f"module 'tune_sgd.huggingface' has no attribute {name!r}")
    return importlib.import_module("tune_sgd.huggingface.trainable").as_trainable
