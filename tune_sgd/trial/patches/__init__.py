"""All use of Tune's private names: one module for each workaround of a fault in Tune.

tests/trial/test_patches.py shows each fault on a trainable of another package, so a test fails
once Ray no longer needs its workaround.
"""

import importlib
import pkgutil

from tune_sgd.trial.patches.base import install_registered


def install(*modules: str) -> None:
    """Installs the workarounds of these modules, or of all."""
    for module in modules or [each.name for each in pkgutil.iter_modules(__path__)]:
        importlib.import_module(f"{__name__}.{module}")
    install_registered()
