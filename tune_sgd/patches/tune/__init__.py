"""All use of Tune's private names: one module for each workaround of a fault in Tune.

tests/trial/test_patches.py shows each fault on a trainable of another package, so a test fails
once Ray no longer needs its workaround.
"""

import functools
import importlib
import pkgutil

from tune_sgd.errors import RAY_CHANGED, warn_changed
from tune_sgd.patches.tune.base import install_registered


def install(*modules: str) -> None:
    """Installs the workarounds of these modules, or of all."""
    for module in modules or _all_modules():
        _register(module)
    install_registered()


@functools.cache
def _all_modules() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__)]


@functools.cache
def _register(module: str) -> None:
    try:
        importlib.import_module(f"{__name__}.{module}")
    except RAY_CHANGED as error:
        warn_changed(f"the fault of Tune's that patches/{module}.py works around is back", error)
