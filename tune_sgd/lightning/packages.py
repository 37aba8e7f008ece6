"""`lightning.pytorch` and `pytorch_lightning` are two copies, whose classes do not mix."""

import functools
import importlib
import logging
import sys
import warnings
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero

from tune_sgd.errors import SettingsError
from tune_sgd.training import user_code

NAMES = ("lightning.pytorch", "pytorch_lightning")
user_code.LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning"}
user_code.LIBRARIES |= {"lightning_utilities", "torchmetrics"}


def package_of(module: object) -> ModuleType:
    """The copy of Lightning that the user's module comes from."""
    for package in filter(None, map(sys.modules.get, NAMES)):
        if isinstance(module, package.LightningModule):
            return package
    if isinstance(module, type):
        raise SettingsError(
            f"module_creator returned the class {module.__name__}. Return an instance of it."
        )
    raise SettingsError(
        f"module_creator returned a {type(module).__name__}. Expected a LightningModule. For a "
        "plain module, use tune_sgd.as_trainable or PyTorchTrainer."
    )


@functools.cache
def subclass(mixin: type, package: ModuleType, base: str) -> Any:
    """A class with the methods of `mixin`, on a base such as "strategies.DDPStrategy"."""
    home, _, name = f"{package.__name__}.{base}".rpartition(".")
    return type(mixin.__name__, (mixin, getattr(importlib.import_module(home), name)), {})


def quiet(package: ModuleType) -> None:
    """Silences Lightning's banner and its advice for a single run, which each trial repeats."""
    logging.getLogger(package.__name__).setLevel(logging.WARNING)
    rank_zero.log.setLevel(logging.WARNING)  # Both copies log through the one imported last.
    for start in ("The number of training batches", "`isinstance\\(treespec, LeafSpec\\)`"):
        warnings.filterwarnings("ignore", start)
