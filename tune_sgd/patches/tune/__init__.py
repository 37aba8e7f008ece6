"""All use of Tune's private names, most of it in workarounds for faults of Tune's.

tests/trial/test_patches.py shows each fault on a trainable of another package, so a test fails
once Ray no longer needs its workaround. docs/patches.rst lists them for users.
"""

import functools
import importlib
import weakref

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.tune import base
from tune_sgd.patches.tune.base import CONTROLLER, Around, Controller, workaround

_MODULES = (
    "actors",
    "goals",
    "interrupts",
    "loggers",
    "memory",
    "pbt",
    "restoring",
    "staging",
    "stopping",
)
_prepared: "weakref.WeakSet[Controller]" = weakref.WeakSet()


def install_early() -> None:
    """Installs what Tune reaches before it calls any method of a trainable."""
    _register("restoring")
    _register("staging")
    base.install("take_old_name", "stage_apart", "spare_users_files")


def install() -> None:
    """Has each run of this package's trials install the workarounds that it needs."""
    for module in _MODULES:
        _register(module)
    base.install("stage_apart", "spare_users_files", "prepare_run")
    if "prepare_run" not in base.installed:
        # No run will say what it needs.
        base.install(*base.WORKAROUNDS)


def _has_our_trial(controller: Controller) -> bool:
    return base.is_our_call(*controller.get_trials()[-1:])


@workaround(CONTROLLER, "_wrapped", applies=_has_our_trial)
def prepare_run(controller: Controller) -> Around:
    """Without this, a run lacks some workarounds, and may hang or lose results."""
    # Tune calls this method as it adds a trial, before it first calls the scheduler.
    if controller not in _prepared:
        _prepared.add(controller)
        base.prepare(controller)
    yield None


@functools.cache
def _register(module: str) -> None:
    with warning_if_changed(f"the faults that patches/tune/{module}.py works around are back"):
        importlib.import_module(f"{__name__}.{module}")
