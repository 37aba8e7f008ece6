"""MosaicML Composer trainers as distributed trials."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_sgd.mosaic.logger import RayLogger
    from tune_sgd.mosaic.trainer import MosaicTrainable, MosaicTrainer

if importlib.util.find_spec("composer") is None:
    raise ImportError(
        "tune_sgd.mosaic needs MosaicML Composer. In a clone of tune_sgd, install it with: "
        "pip install '.[mosaic]'. It pins an older torch, so use a venv of its own."
    )

__all__ = ["MosaicTrainable", "MosaicTrainer", "RayLogger"]

# Imported on first use: a coordinator needs no Composer, and a replica no Tune.
_HOMES = {"MosaicTrainable": "trainer", "MosaicTrainer": "trainer", "RayLogger": "logger"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tune_sgd.mosaic' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tune_sgd.mosaic.{_HOMES[name]}"), name)
